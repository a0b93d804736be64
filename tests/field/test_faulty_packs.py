"""Real processes: nothing that a task does, and no kill, puts a device out of reach."""

import random
import time

import psutil

from flare_client.link.allowance import Allowance
from flare_lab.relay import Relay
from rigs.deployment import same_weights, wait_until
from rigs.packs import OTHER_MODEL, Field

ON_A_DEVICE = """
import os, time
def model(site):
    if site.name != "server":
        {}
    return nn.Linear(20, 3)
"""


def test_a_task_that_kills_its_process_or_hangs_gives_way_to_the_next(tmp_path):
    with Field(tmp_path) as field:
        server = field.serve("first", "", "--rounds", 3)
        device = field.trusting_device(0, 1)
        assert server.wait(200) == 0
        first = field.run / "model.safetensors"
        for name, code, log, sign in (
            ("dies", "os.kill(os.getpid(), 9)", "server", "ended 3 times"),
            ("hangs", "print('asleep', flush=True); time.sleep(250)", "device-0", "asleep"),
        ):
            server = field.serve(name, ON_A_DEVICE.format(code))
            wait_until(lambda log=log, sign=sign: sign in field.log(log))
            server.terminate()
            server.wait(60)
            assert same_weights(field.export(0), first)
        assert field.serve("second", OTHER_MODEL, "--rounds", 3).wait(100) == 0
        assert same_weights(field.export(0), field.run / "model.safetensors")
        assert len(psutil.Process(device.pid).children()) == 1


def test_without_trust_a_pack_is_neither_fetched_nor_run(tmp_path):
    with Field(tmp_path) as field:
        field.serve("first")
        assert field.device(0, 1).wait(200) == 2
        assert "with --trust" in field.log("device-0")
        assert not (tmp_path / "device-0" / "packs").exists()


def test_a_device_killed_all_through_a_change_of_task_comes_back(tmp_path):
    draw, state = random.Random(0), tmp_path / "device-0" / "packs"

    def held():
        return max((path.stat().st_size for path in state.glob("*.flare")), default=0)

    with Field(tmp_path) as field, Relay(field.server_port, round_trip=0.1) as slow:

        def restarted(device=None):
            if device:
                workers = psutil.Process(device.pid).children()
                device.kill()
                device.wait()
                wait_until(lambda: not any(map(is_working, workers)), 20)
            return field.trusting_device(
                0, 1, "--allowance", "9MB", address=f"127.0.0.1:{slow.port}"
            )

        server, device = field.serve("first", "", "--rounds", 3), restarted()
        assert server.wait(200) == 0
        (table := tmp_path / "sources" / "table").write_bytes(draw.randbytes(900_000))
        server = field.serve("second", OTHER_MODEL, "--rounds", 40, included=[table])
        for size in range(100_000, 900_000, 200_000):
            wait_until(lambda size=size: held() > size)
            device = restarted(device)
        for seconds in (0, 0.3, 1):
            wait_until(psutil.Process(device.pid).children)
            time.sleep(seconds)
            device = restarted(device)
        wait_until(psutil.Process(device.pid).children)[0].kill()
        field.wait_for_round(5)
        device = restarted(device)
        field.wait_for_round(15)
        psutil.Process(device.pid).children()[0].kill()
        assert server.wait(200) == 0
        assert same_weights(field.export(0), field.run / "model.safetensors")
        assert sum(line["down_bytes"] for line in field.records()) < held() + 5 * 30_000
        assert held() < Allowance(state.parent, 9_000_000).spent < 2 * held()


def is_working(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
