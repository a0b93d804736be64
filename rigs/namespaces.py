"""Two network namespaces, a server's and a device's, joined by a link. Needs root and iproute2."""

import ctypes
import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

from rigs.link_rig import eventually

SERVER_ADDRESS = "10.77.0.1"
DEVICE_ADDRESS = "10.77.0.2"
SERVER_IPV6, DEVICE_IPV6 = "fd77::1", "fd77::2"
ETHERNET_HEADER = 14
_CLONE_NEWNET = 0x40000000


class Namespace:
    def __init__(self, role):
        self.name = f"flare-{threading.get_native_id()}-{role}"

    def __enter__(self):
        if os.geteuid():
            sys.exit("Network namespaces need root.")
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        self.ip("link set lo up")
        self.run("sysctl", "-qw", "net.ipv6.conf.default.disable_ipv6=1")
        return self

    def __exit__(self, *_):
        subprocess.run(["ip", "netns", "delete", self.name], check=True)

    def run(self, *command, text=None):
        command = ["ip", "netns", "exec", self.name, *command]
        return subprocess.run(
            command, input=text, text=True, check=True, stdout=subprocess.PIPE
        ).stdout

    def ip(self, arguments):
        return self.run("ip", *arguments.split())

    def nft(self, rules):
        self.run("nft", "-f", "-", text=f"flush ruleset\n{rules}\n")

    @contextmanager
    def process(self, *command, **options):
        with subprocess.Popen(
            ["ip", "netns", "exec", self.name, *map(str, command)], **options
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def entered(self):
        """Threads started inside this block stay in the namespace."""
        home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        there = os.open(f"/run/netns/{self.name}", os.O_RDONLY)
        try:
            _setns(there)
            yield
        finally:
            _setns(home)
            os.close(home)
            os.close(there)

    def ip_bytes(self):
        """IP bytes through the interface, in both directions."""
        counts = json.loads(self.ip("-json -stats link show wan"))[0]["stats64"]
        return sum(c["bytes"] - ETHERNET_HEADER * c["packets"] for c in counts.values())


def _setns(descriptor):
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")


def address_ends(server, device, ipv6=False):
    """Give each namespace's `wan` an address, and spare it ARP, which no carrier would bill."""
    ends = [
        (server, SERVER_IPV6 if ipv6 else SERVER_ADDRESS, "02:00:00:00:00:01"),
        (device, DEVICE_IPV6 if ipv6 else DEVICE_ADDRESS, "02:00:00:00:00:02"),
    ]
    for (end, address, mac), (_, peer, peer_mac) in (ends, ends[::-1]):
        if ipv6:  # With no link-local address, and so no search for routers.
            end.ip("link set wan addrgenmode none")
            end.run("sysctl", "-qw", "net.ipv6.conf.wan.disable_ipv6=0")
        # One segment a packet, so that every header is counted.
        end.ip(f"link set wan address {mac} gso_max_segs 1 up")
        end.ip(f"address add {address}/{'64 nodad' if ipv6 else 24} dev wan")
        end.ip(f"neighbour add {peer} lladdr {peer_mac} dev wan")


@contextmanager
def cable():
    """Yield the server's and the device's namespaces, joined directly."""
    with Namespace("server") as server, Namespace("device") as device:
        server.ip(f"link add wan type veth peer name wan netns {device.name}")
        address_ends(server, device)
        yield server, device


@contextmanager
def long_haul(folder, round_trip_ms, loss_percent=0, ipv6=False):
    """The same through a third namespace that delays and loses packets; it is yielded last.

    Needs nftables, vde-switch and vde-wirefilter, which work on kernels that have no netem.
    """
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "stdin": subprocess.PIPE}
    with ExitStack() as stack:
        server, device, path = (
            stack.enter_context(Namespace(role)) for role in ("server", "device", "path")
        )
        for end, side in ((server, "a"), (device, "b")):
            end.ip(f"link add wan type veth peer name end_{side} netns {path.name}")
            path.ip(f"tuntap add tap_{side} mode tap")
            path.ip(f"link add bridge_{side} type bridge mcast_snooping 0")
            for port in (f"end_{side}", f"tap_{side}"):
                path.ip(f"link set {port} master bridge_{side} up")
            path.ip(f"link set bridge_{side} up")
        address_ends(server, device, ipv6)
        hub = folder / "hub"
        stack.enter_context(
            path.process("vde_switch", "--hub", "--tap", "tap_a", "--sock", hub, **quiet)
        )
        eventually((hub / "ctl").exists)
        wire = ["wirefilter", "-v", f"{hub}:tap://tap_b", "-d", round_trip_ms / 2]
        stack.enter_context(path.process(*wire, **quiet))
        eventually(lambda: "LOWER_UP" in path.ip("link show tap_b"))
        lose(path, loss_percent)
        yield server, device, path


def lose(path, percent):
    """Drop this share of the packets in each direction, out of both ends' sight."""
    drop = "drop" if percent == 100 else f"numgen random mod 100 < {percent} drop"
    chains = "\n".join(
        f'chain {side} {{ type filter hook ingress device "end_{side}" priority 0; {drop}; }}'
        for side in "ab"
    )
    path.nft(f"table netdev loss {{\n{chains}\n}}" if percent else "")
