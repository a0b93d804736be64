"""What a planned reconnect adds to a round, in whole IP packets at the device's interface.

    sudo .venv/bin/python -m benchmarks.reconnect_bytes [--ipv6]

The real gateway and link run in network namespaces 100 ms apart, with frames of a default round's
size and no training. Needs what benchmarks.carrier_bytes does.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from flare_client.link.reconnect import Rest, Route
from flare_client.link.responder import Answer
from flare_common.protocol.link import Timing
from flare_server.fleet.register import Fleet
from flare_server.gateway.gateway import Gateway
from flare_server.transport import Joined
from rigs.link_rig import Device, Events
from rigs.namespaces import SERVER_ADDRESS, SERVER_IPV6, long_haul

TIMING = Timing(heartbeat=60, patience=4, probe=1, lead=1.2)
REST, REQUEST, REPLY = 3, bytes(285), bytes(155)


def rounds(count, rest, ipv6):
    """The bytes of each round, from one request to the next."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(Route, "plan", lambda *_: rest))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server, device, _ = stack.enter_context(long_haul(folder, 100, ipv6=ipv6))
        host = f"[{SERVER_IPV6}]" if ipv6 else SERVER_ADDRESS
        fleet, invite = Fleet(folder / "fleet"), folder / "invite"
        invite.write_text(fleet.invite())
        with server.entered():
            gateway = stack.enter_context(Gateway(f"{host}:0", fleet, timing=TIMING))
        events, answer = Events(gateway), Answer(REPLY, REST)
        with device.entered():
            place = gateway.port, folder / "device-0", invite
            stack.enter_context(Device(*place, lambda _: answer, host, timing=TIMING))
        node, sizes = events.next(Joined).node, []
        for _ in range(count + 1):
            before = device.ip_bytes()
            events.ask(node, REQUEST)
            time.sleep(REST)
            sizes.append(device.ip_bytes() - before)
        return sizes[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--ipv6", action="store_true")
    given = parser.parse_args()
    kept, redialled = (rounds(given.rounds, rest, given.ipv6) for rest in (Rest.HOLD, Rest.LEAVE))
    print(f"a round on a kept connection: {kept}\nwith a reconnect: {redialled}")
    added = [size - statistics.median(kept) for size in redialled]
    print(f"a reconnect: {statistics.median(added):,.0f} B, and at most {max(added):,.0f} B")


if __name__ == "__main__":
    main()
