"""Real processes: devices that hold only an invite and a key go from task to task."""

from flare_server.fleet.register import Fleet
from rigs.deployment import same_weights, wait_until
from rigs.packs import OTHER_MODEL, Field

LEAVES_A_MARK = "import sys\nsys.mark = 1\nprint('to stdout')\n"
BROKEN = OTHER_MODEL + "def loss(model, batch):\n    return batch[7]\n"
FINDS_NO_MARK = OTHER_MODEL + "import sys\nassert not hasattr(sys, 'mark')\n"


def test_two_devices_train_one_task_outlast_a_broken_one_and_train_another(tmp_path):
    settings = "--rounds", 20, "--min-devices", 2
    with Field(tmp_path) as field:
        server = field.serve("first", LEAVES_A_MARK, *settings)
        devices = [field.trusting_device(i, 2) for i in (0, 1)]
        assert server.wait(200) == 0
        first = field.run / "model.safetensors"

        server = field.serve("broken", BROKEN, *settings)
        wait_until(lambda: all(f"device-{i}: IndexError" in field.log("server") for i in (0, 1)))
        server.terminate()
        server.wait(60)
        assert all(same_weights(field.export(i), first) for i in (0, 1))

        assert field.serve("second", FINDS_NO_MARK, *settings).wait(200) == 0
        assert [line["devices"] for line in field.records()] == [2] * 20
        assert field.records()[-1]["metrics"]["accuracy"] > 0.9
        assert all(same_weights(field.export(i), field.run / "model.safetensors") for i in (0, 1))
        assert [device.pack for device in Fleet(field.fleet).devices()] == ["second #3"] * 2
        for device in devices:
            device.terminate()
        assert [device.wait(60) for device in devices] == [0, 0]
