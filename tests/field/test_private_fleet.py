"""A private run with real processes, over TLS."""

import json

from flare_common.privacy.accounting import cost_of, epsilon_of, rounded_up
from rigs.deployment import Deployment


def test_a_killed_device_is_charged_for_all_its_work_and_a_wary_one_sits_out(tmp_path):
    with Deployment(tmp_path) as fleet:
        server = fleet.server("--epsilon", 4, "--rounds", 30, "--min-devices", 2, "--every", "50ms")
        device, wary = (
            fleet.device(at, 2, "--max-epsilon", most) for at, most in enumerate([4, 2])
        )
        fleet.wait_for_round(5)
        device.kill()
        device.wait()
        device = fleet.device(0, 2, "--max-epsilon", 4)
        assert [process.wait(200) for process in (server, device, wary)] == [0, 0, 0]
        (draws,) = json.loads((tmp_path / "device-0" / "privacy.json").read_text())["runs"].values()
        spent = epsilon_of(cost_of({int(key): count for key, count in draws.items()}), 1e-5)
        assert sum(draws.values()) > 30 * 4
        assert fleet.records()[-1]["epsilon"] == rounded_up(spent) <= 4
        assert {line["devices"] for line in fleet.records()} == {1}
        assert "its --max-epsilon is 2" in fleet.log("device-1")
        assert ":INFO:" not in fleet.log("device-0")  # Opacus's own format for the root logger.
        assert "Privacy" in fleet.command("flare-server", "status", "--run", fleet.run).stdout
