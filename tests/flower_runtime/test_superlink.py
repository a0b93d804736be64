import pytest
from safetensors.torch import load_file

from rigs.deployment import records, same_weights
from rigs.superlink import PATIENCE, ROOT, SuperLink, wait_until
from tests.tasks.made_up_data import write_mnist

pytestmark = pytest.mark.timeout(2 * PATIENCE)


@pytest.fixture
def flower(tmp_path):
    with SuperLink(tmp_path) as flower:
        yield flower


def test_a_run_survives_flwr_stop_and_a_superlink_restart(flower):
    superlink = flower.superlink()
    endless = {"min_devices": 2, "every": "200ms", "set": "steps=2 task.width=16"}
    first = flower.submit_task(**endless)
    exports = [flower.folder / f"model-{index}.safetensors" for index in range(2)]
    devices = [flower.device(index, 2, "--export", exports[index]) for index in range(2)]
    wait_until(lambda: len(flower.records()) >= 3)
    flower.wait_for(first, "Round 1: 2 devices")

    flower.flwr("stop", first)
    second = flower.submit_task(**endless)  # At once, while the first may hold folder and port.
    flower.wait_for(second, "Resuming after round")
    resumed_at = len(flower.records())
    wait_until(lambda: len(flower.records()) >= resumed_at + 2)

    flower.crash(superlink)
    before = flower.records()
    rounds = len(before) + 20
    flower.superlink()
    flower.submit_task(**endless | {"every": "0s", "rounds": rounds})
    assert [device.wait(PATIENCE) for device in devices] == [0, 0]
    after = flower.records()
    assert after[: len(before)] == before
    assert [record["round"] for record in after] == list(range(1, rounds + 1))
    assert after[-1]["metrics"]["accuracy"] > 0.8
    for export in exports:
        assert same_weights(export, flower.run / "model.safetensors")


def test_a_stock_supernode_trains_beside_a_device(flower):
    flower.superlink()
    exports = [flower.folder / f"model-{index}.safetensors" for index in range(2)]
    flower.supernode(
        "supernode", task=flower.task, partition_id=1, num_partitions=2, flare_export=exports[1]
    )
    run = flower.submit_task(rounds=2, min_devices=2, set="deadline=10m")
    device = flower.device(0, 2, "--export", exports[0])
    assert device.wait(PATIENCE) == 0
    flower.wait_for(run, "The run is complete")
    assert [record["devices"] for record in flower.records()] == [2, 2]
    assert all(record["up_bytes"] <= 2 * 128 for record in flower.records())
    for export in exports:
        assert same_weights(export, flower.run / "model.safetensors")


def test_the_adapted_example_runs_on_a_stock_supernode(flower):
    write_mnist(flower.folder)
    flower.superlink()
    flower.supernode("supernode", partition_id=0, num_partitions=1)
    example = ROOT / "examples" / "flower-app" / "adapted"
    run = flower.submit(example, data=flower.folder, nodes=1, rounds=1)
    flower.wait_for(run, "The run is complete")
    (folder,) = (flower.folder / "data-home" / "flare-fl" / "runs").iterdir()
    (record,) = records(folder)
    assert record["metrics"].keys() == {"accuracy", "validation_accuracy"}
    assert record["up_bytes"] < 1500  # The update, BatchNorm's statistics and the scores.
    assert load_file(folder / "model.safetensors")["1.num_batches_tracked"] == 3
