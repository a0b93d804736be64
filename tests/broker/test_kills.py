"""Real processes: two gateways, the broker and the server, each killed in mid-run."""

import json

from rigs.broker import Nats
from rigs.deployment import Deployment, free_port, same_weights, wait_until


def test_a_run_through_every_kill_has_the_bits_of_one_in_a_single_process(tmp_path):
    settings = ["--uplink", "40B", "--set", "min_updates=2"]
    with Deployment(tmp_path) as fleet, Nats(tmp_path) as nats:
        addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
        folders = [tmp_path / "far", fleet.fleet]
        fleet.command("flare-server", "certify", folders[0], "--fleet", fleet.fleet)

        def gateway(n):
            flags = ["--broker", nats.url, "--fleet", folders[n], "--listen", addresses[n]]
            return fleet.start(f"gateway-{n}", "flare-server", "gateway", *flags)

        def server():
            return fleet.server(*settings, "--broker", nats.url, "--listen", "off")

        def after_some_rounds(kill):
            fleet.wait_for_round(len(fleet.records()) + 5)
            kill()

        def gateways_shown():
            shown = json.loads(
                fleet.command("flare-server", "status", "--run", fleet.run, "--json").stdout
            )
            return {gateway["name"]: gateway["devices"] for gateway in shown["gateways"]}

        first, run = gateway(0), server()
        exports = [tmp_path / f"{index}.safetensors" for index in range(2)]
        both = ",".join(addresses)
        devices = [fleet.device(i, 2, "--export", exports[i], address=both) for i in range(2)]
        after_some_rounds(first.kill)
        wait_until(lambda: gateways_shown() == {addresses[0]: 2})
        second = gateway(1)
        after_some_rounds(nats.kill)
        nats.start()
        after_some_rounds(run.kill)
        run.wait()
        rounds = len(fleet.records()) + 10
        settings += ["--rounds", rounds]
        run = server()
        assert [process.wait(120) for process in (run, *devices)] == [0, 0, 0]
        second.terminate()
        assert second.wait(30) == 0
        lines = [(line["round"], line["devices"]) for line in fleet.records()]
        assert lines == [(round, 2) for round in range(1, rounds + 1)]
        assert "Traceback" not in "".join(map(fleet.log, ("server", "gateway-0", "gateway-1")))

        alone = ["--task", fleet.task, "--run", tmp_path / "alone", "--devices", 2, "--threads", 1]
        fleet.command("flare-lab", "simulate", *alone, *settings)
        for model in (fleet.run / "model.safetensors", *exports):
            assert same_weights(model, tmp_path / "alone" / "model.safetensors")
