import socket
import threading

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, Strategy
from safetensors.torch import load_file, load_model

from flare_client import client_app, flare_mod, pull
from flare_common.errors import FlareError
from flare_common.flower.frames import frame_in
from flare_common.protocol.wire import round_pb2 as wire
from flare_server import FlareStrategy
from flare_server.flower import grid_transport
from rigs import tiny_app
from rigs.deployment import TINY_TASK, records
from rigs.memory_grid import MemoryGrid

RUN_CONFIG = {"steps": tiny_app.STEPS}


@pytest.fixture(autouse=True)
def quick_roll_call(monkeypatch):
    monkeypatch.setattr(grid_transport, "ROLL_CALL_EVERY", 0.02)


def strategy(folder, task=None, **options):
    options = {"min_devices": 2, "min_updates": 2, "status": "off"} | options
    return FlareStrategy(task, run=folder / "run", **options)


def task_grid(folder, **options):
    return MemoryGrid(client_app.app, folder, task=str(TINY_TASK), **options)


def first_model(tied=True):
    torch.manual_seed(0)
    return tiny_app.network(tied)


def run_app(folder, rounds, *, app=tiny_app.app, tied=True, config=None, **options):
    grid = MemoryGrid(app, folder, run_config=RUN_CONFIG)
    result = strategy(folder, **options).start(
        grid,
        ArrayRecord(first_model(tied).state_dict()),
        rounds,
        timeout=100,
        train_config=ConfigRecord(config or {"lr": 0.05}),
        evaluate_fn=lambda round, arrays: MetricRecord(
            {"accuracy": tiny_app.score(tiny_app.loaded(arrays, tied)), "rounds": [round]}
        ),
    )
    return result, grid


def test_a_task_resumes_on_nodes_that_came_back_with_new_ids(tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    result = strategy(whole, TINY_TASK).start(task_grid(whole), num_rounds=6)
    assert result.evaluate_metrics_serverapp[6]["accuracy"] > 0.6
    strategy(parts, TINY_TASK).start(task_grid(parts), num_rounds=3)
    resumed = strategy(parts, TINY_TASK).start(task_grid(parts, first_id=50), num_rounds=6)
    assert list(resumed.train_metrics_clientapp) == [1, 2, 3, 4, 5, 6]
    saved = load_file(whole / "run" / "model.safetensors")
    for name, tensor in resumed.arrays.to_torch_state_dict().items():
        assert tensor.equal(saved[name])


def test_an_update_whose_reply_expired_still_counts_once(tmp_path):
    clean, faulty = tmp_path / "clean", tmp_path / "faulty"
    expected = strategy(clean, TINY_TASK).start(task_grid(clean), num_rounds=3).arrays
    grid, lost = task_grid(faulty), []

    def lose_one(message, reply):
        request = wire.Request.FromString(frame_in(message))
        if request.HasField("train") and request.round == 1 and not lost:
            lost.append(request)
            return Message(Error(4, "expired"), reply_to=message)
        return reply

    grid.tamper = lose_one
    arrays = strategy(faulty, TINY_TASK).start(grid, num_rounds=3).arrays
    assert lost
    assert all(arrays[name].data == expected[name].data for name in expected)


@pytest.mark.parametrize("with_model", [False, True])
def test_an_app_learns_with_batchnorm_and_tied_weights(tmp_path, with_model):
    model = first_model() if with_model else None
    result, grid = run_app(tmp_path, 8, model=model, eval_every=4, uplink="64B")
    state, first = result.arrays.to_torch_state_dict(), first_model().state_dict()
    assert list(state) == list(first)
    assert tiny_app.score(tiny_app.loaded(result.arrays)) > 0.7
    counter = state["1.num_batches_tracked"]
    assert (counter.dtype, counter.item()) == (torch.int64, 8 * tiny_app.STEPS)
    assert not state["4.weight"].equal(first["4.weight"])
    assert state["2.weight"].equal(state["4.weight"] if with_model else first["2.weight"])
    if with_model:
        load_model(tiny_app.network(), tmp_path / "run" / "model.safetensors")

    on_server, on_devices = result.evaluate_metrics_serverapp, result.evaluate_metrics_clientapp
    assert {round: scores["rounds"] for round, scores in on_server.items()} == {
        round: [round] for round in (0, 4, 8)
    }
    assert on_devices[8]["round"] == 8
    assert on_devices[8]["accuracy"] == pytest.approx(on_server[8]["accuracy"])
    third = result.train_metrics_clientapp[3]
    assert third["up_bytes"] <= 2 * 64 and third["down_bytes"] <= 2 * 128
    assert max(reply for _, reply in grid.sizes) < result.arrays.count_bytes() / 4


@pytest.mark.parametrize("tied", [False, True])
def test_with_dense_updates_the_mod_gives_what_flowers_fedavg_does(tmp_path, tied):
    app = tiny_app.build(tied=tied)
    ours, grid = run_app(tmp_path, 3, app=app, tied=tied, algorithm="fedavg")
    first, config = ArrayRecord(first_model(tied).state_dict()), ConfigRecord({"lr": 0.05})
    theirs = FedAvg().start(grid, first, 3, train_config=config)
    ours, theirs = (tiny_app.loaded(result.arrays, tied) for result in (ours, theirs))
    torch.testing.assert_close(ours[:1].state_dict(), theirs[:1].state_dict())
    torch.testing.assert_close(ours[2:].state_dict(), theirs[2:].state_dict())
    # Each device keeps its own statistics between rounds, and averaging is linear.
    torch.testing.assert_close(ours[1].running_var, theirs[1].running_var, rtol=1e-4, atol=0)


def test_the_apps_config_arrives_whole_and_may_change_on_resuming(tmp_path):
    seen = []

    def watch(message, context, call_next):
        if message.metadata.message_type == "train":
            seen.append(dict(message.content["config"]))
        return call_next(message, context)

    app = tiny_app.build([flare_mod, watch])
    first = {"lr": 0.05, "note": " é\n", "key": b"\0\xff", "sizes": [1, 2], "on": True}
    run_app(tmp_path, 1, app=app, config=first)
    run_app(tmp_path, 2, app=app, config={"lr": 0.01})
    assert seen == 2 * [first | {"server-round": 1}] + 2 * [{"lr": 0.01, "server-round": 2}]


def test_each_start_without_a_folder_begins_a_new_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    unnamed, folders = FlareStrategy(TINY_TASK, status="off"), set()
    for _ in range(2):
        unnamed.start(task_grid(tmp_path, nodes=1), num_rounds=1)
        assert len(records(unnamed.folder)) == 1
        folders.add(unnamed.folder)
    assert len(folders) == 2


def test_it_waits_for_its_predecessors_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        waiting = strategy(tmp_path, TINY_TASK, listen=listen, insecure=True)
        threading.Timer(1, taken.close).start()
        waiting.start(task_grid(tmp_path), num_rounds=1)
    assert len(records(tmp_path / "run")) == 1


@pytest.mark.parametrize(
    ("app", "advice"),
    [(tiny_app.build(mods=[]), "flare_mod"), (tiny_app.app, "Run the task here")],
)
def test_a_node_with_the_wrong_app_is_told_what_to_do(tmp_path, caplog, app, advice):
    waiting = strategy(tmp_path, TINY_TASK)
    grid = MemoryGrid(app, tmp_path)
    grid.get_node_ids = lambda: (advice in caplog.text and waiting.stop.set()) or list(grid.nodes)
    waiting.start(grid, num_rounds=1)
    assert advice in caplog.text
    assert not records(tmp_path / "run")


def test_mistakes_are_refused_at_once(tmp_path):
    grid, arrays = task_grid(tmp_path), ArrayRecord(first_model().state_dict())
    assert isinstance(strategy(tmp_path), Strategy)
    with pytest.raises(FlareError, match="Did you mean 'uplink'"):
        FlareStrategy(uplnk="1kB")
    with pytest.raises(FlareError, match="min_devices"):
        FlareStrategy(min_available_nodes=2)
    with pytest.raises(FlareError, match="initial_arrays"):
        strategy(tmp_path).start(grid)
    with pytest.raises(FlareError, match="its own model"):
        strategy(tmp_path, TINY_TASK).start(grid, arrays)
    with pytest.raises(FlareError, match="Pass a grid"):
        strategy(tmp_path, TINY_TASK).start()
    with pytest.raises(FlareError, match=r"'0\.weight'"):
        strategy(tmp_path, model=torch.nn.Linear(1, 1)).start(grid, arrays)
    with pytest.raises(FlareError, match="No run is open"):
        strategy(tmp_path).configure_train(2, arrays, ConfigRecord(), grid)


def test_weights_outside_the_pulled_optimiser_lose_nothing_of_their_residual(tmp_path):
    """The app moves one tensor by itself, once. Nothing but the recipe's decay may shrink that."""
    app = ClientApp(mods=[flare_mod])

    @app.train()
    def train(message, context):
        model = torch.nn.Linear(1, 4000)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimizer = torch.optim.SGD([model.weight], lr=0)
        pull(model, optimizer)
        optimizer.step()
        model.bias.data += message.content["config"]["server-round"] == 1
        metrics = MetricRecord({"num-examples": 1})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    first = ArrayRecord(torch.nn.Linear(1, 4000).state_dict())
    options = {"evaluate_on_devices": False, "uplink": "16B"}
    strategy(tmp_path, **options).start(MemoryGrid(app, tmp_path), first, 3)
    residual = load_file(tmp_path / "node-0" / "run.safetensors")["residual"]
    assert residual[4000:].median() > 0.9
