from flare_common.protocol.link import Timing
from flare_lab.relay import Relay
from flare_server.status.reading import RunReader
from rigs.deployment import Deployment


def test_a_device_learns_the_plan_and_status_shows_what_it_has_moved(tmp_path):
    with Deployment(tmp_path, timing=Timing(day=50)) as fleet, Relay(fleet.server_port) as relay:
        server = fleet.server("--plan", "5 MB", "--rounds", 3)
        device = fleet.device(0, 1, address=f"127.0.0.1:{relay.port}")
        assert (server.wait(120), device.wait(120)) == (0, 0)
        assert "For a plan of 5 MB" in fleet.log("server")
        (row,) = RunReader(fleet.run).read()["devices"]
        assert relay.total < row["plan_bytes"] < 2 * relay.total  # The relay sees no headers.
        assert [line["round"] for line in fleet.records() if line["every"]] == [1, 2, 3]
