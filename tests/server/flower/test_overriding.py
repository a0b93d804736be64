"""Subclasses and wrappers of FlareStrategy, written as they would be for FedAvg."""

import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower
from safetensors import safe_open
from safetensors.torch import load_file

from flare_client import client_app, flare_mod
from flare_common.errors import FlareError
from flare_server import FlareStrategy
from flare_server.flower import app_task, grid_transport
from flare_server.rounds import evaluating
from rigs import tiny_app
from rigs.deployment import TINY_TASK, records
from rigs.memory_grid import MemoryGrid
from rigs.strategies import Delegating, HalvesAndSaves, Halving


@pytest.fixture(autouse=True)
def quick_roll_call(monkeypatch):
    monkeypatch.setattr(grid_transport, "ROLL_CALL_EVERY", 0.02)


def made(kind, folder, task=None, **options):
    return kind(task, run=folder / "run", **{"min_devices": 2, "status": "off"} | options)


def app_grid(folder, seen=None, nodes=2):
    def watch(message, context, call_next):
        if seen is not None:
            seen.append((message.metadata.message_type, context.node_id, message.content["config"]))
        return call_next(message, context)

    return MemoryGrid(tiny_app.build([flare_mod, watch], tied=False), folder, nodes, {"steps": 2})


def task_grid(folder, nodes=2):
    return MemoryGrid(client_app.app, folder, nodes, task=str(TINY_TASK))


def first_arrays():
    torch.manual_seed(0)
    return ArrayRecord(tiny_app.network(tied=False).state_dict())


def train(strategy, grid, rounds):
    return strategy.start(grid, first_arrays(), rounds, train_config=ConfigRecord({"lr": 0.04}))


def same(first, second):
    return {k: a.data for k, a in first.items()} == {k: a.data for k, a in second.items()}


def test_a_subclass_decays_the_rate_and_saves_arrays_as_under_fedavg(tmp_path):
    class HalvingFedAvg(HalvesAndSaves, flower.FedAvg):
        pass

    strategies = made(Halving, tmp_path, algorithm="fedavg"), HalvingFedAvg()
    for name, strategy in zip(("ours", "theirs"), strategies, strict=True):
        strategy.saves, strategy.period = tmp_path / name, 2
        train(strategy, app_grid(tmp_path), 5)
    for round in range(1, 6):
        ours, theirs = (torch.load(tmp_path / name / f"{round}.pt") for name in ("ours", "theirs"))
        # FedAvg turns BatchNorm's counter into a float.
        torch.testing.assert_close(ours, theirs, check_dtype=False, rtol=1e-4, atol=1e-5)


def test_a_decay_is_neither_forgotten_nor_repeated_on_resuming(tmp_path):
    seen = []
    for rounds in (3, 4, 6):
        strategy = made(Halving, tmp_path, evaluate_on_devices=False)
        strategy.saves, strategy.period = tmp_path / "saves", 2
        train(strategy, app_grid(tmp_path, seen), rounds)
    rates = {config["server-round"]: config["lr"] for _, _, config in seen}
    assert rates == {1: 0.04, 2: 0.02, 3: 0.02, 4: 0.01, 5: 0.01, 6: 0.005}


def test_a_subclass_picks_nodes_and_gives_each_its_own_config(tmp_path):
    class Picking(FlareStrategy):
        def configure_train(self, server_round, arrays, config, grid):
            nodes = sorted(grid.get_node_ids())
            for node in nodes[server_round % 2 :: 2]:
                content = {"arrays": arrays, "config": ConfigRecord({"lr": node / 1000})}
                yield Message(RecordDict(content), node, "train")

        def configure_evaluate(self, server_round, arrays, config, grid):
            config["note"] = "hello"
            return list(super().configure_evaluate(server_round, arrays, config, grid))[:1]

    seen = []
    train(made(Picking, tmp_path, min_devices=3), app_grid(tmp_path, seen, 3), 2)
    trained = {(c["server-round"], node, c["lr"]) for kind, node, c in seen if kind == "train"}
    assert trained == {(1, 11, 0.011), (2, 10, 0.01), (2, 12, 0.012)}
    assert [(n, c["note"]) for kind, n, c in seen if kind == "evaluate"] == [(10, "hello")] * 2


def test_a_subclass_reads_filters_and_weighs_replies(tmp_path):
    class Judging(FlareStrategy):
        def aggregate_train(self, server_round, replies):
            first, second, _ = replies
            assert first.content["metrics"]["train_loss"] > 0
            first.content["metrics"]["num-examples"] = 100
            self.sent = [self.update_in(reply).values for reply in (first, second)]
            arrays, metrics = super().aggregate_train(server_round, [first, second])
            metrics["mine"] = 7
            return arrays, metrics

        def aggregate_evaluate(self, server_round, replies):
            return MetricRecord({"worst": min(r.content["metrics"]["accuracy"] for r in replies)})

    strategy = made(Judging, tmp_path, min_devices=3, algorithm="fedavg")
    result = train(strategy, app_grid(tmp_path, nodes=3), 1)
    moved = result.arrays["0.weight"].numpy() - first_arrays()["0.weight"].numpy()
    expected = (strategy.sent[0] + 2 * strategy.sent[1]) / 3
    assert moved.ravel() == pytest.approx(expected[: moved.size], abs=1e-6)
    assert result.train_metrics_clientapp[1]["mine"] == 7
    (record,) = records(tmp_path / "run")
    assert record["devices"] == 2
    assert record["metrics"] == dict(result.evaluate_metrics_clientapp[1])
    assert record["metrics"].keys() == {"worst"}


def test_a_run_that_overrides_nothing_builds_no_arrays_in_its_rounds(tmp_path, monkeypatch):
    built, real = [], app_task.arrays_of
    monkeypatch.setattr(app_task, "arrays_of", lambda *given: built.append(1) or real(*given))
    train(made(FlareStrategy, tmp_path), app_grid(tmp_path), 5)
    assert len(built) == 1


def test_a_subclass_that_changes_the_arrays_is_refused(tmp_path):
    class Shrinking(FlareStrategy):
        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            arrays["0.bias"] = Array(arrays["0.bias"].numpy() / 2)
            return arrays, metrics

    with pytest.raises(FlareError, match="only by sparse deltas"):
        train(made(Shrinking, tmp_path), app_grid(tmp_path), 2)


@pytest.mark.parametrize(
    ("config", "complaint"), [({"epochs": 2}, "no use for 'epochs'"), ({"lr": -1}, "lr cannot")]
)
def test_a_config_that_a_task_cannot_follow_is_refused(tmp_path, config, complaint):
    with pytest.raises(FlareError, match=complaint):
        made(FlareStrategy, tmp_path, TINY_TASK).start(
            task_grid(tmp_path), train_config=ConfigRecord(config)
        )


def test_a_wrapper_that_delegates_trains_to_the_same_bits(tmp_path):
    options = {"uplink": "64B", "eval_every": 1}
    own = train(made(FlareStrategy, tmp_path / "own", **options), app_grid(tmp_path / "own"), 4)
    inner = made(FlareStrategy, tmp_path, **options)
    wrapper = Delegating(inner)
    result = train(wrapper, app_grid(tmp_path), 4)
    assert same(result.arrays, own.arrays)
    assert result.evaluate_metrics_clientapp[4] == own.evaluate_metrics_clientapp[4]
    assert [reply.content["metrics"]["num-examples"] for reply in wrapper.replies] == [200] * 8
    published = load_file(tmp_path / "run" / "model.safetensors")
    torch.testing.assert_close(published, dict(own.arrays.to_torch_state_dict()), rtol=0, atol=0)
    inner.close()
    assert (tmp_path / "run" / "report.html").exists()


def test_a_wrapped_task_outlasts_a_lost_reply_and_ends_with_its_last_round(tmp_path):
    class Careless(Delegating):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, list(replies)[server_round == 2 :])

    inner = made(FlareStrategy, tmp_path, TINY_TASK, rounds=12)
    Careless(inner).start(task_grid(tmp_path), ArrayRecord(), 12)
    lines = records(tmp_path / "run")
    assert [lines[at]["devices"] for at in (0, 1, -1)] == [2, 1, 2]
    assert lines[-1]["metrics"]["accuracy"] > 0.8
    assert (tmp_path / "run" / "report.html").exists()


@pytest.mark.parametrize(
    ("wrapper", "arguments", "mod"),
    [
        ("ServerSideFixed", (0.1, 1.0, 2), None),
        ("ServerSideAdaptive", (0.1, 2), None),
        ("ClientSideFixed", (0.1, 1.0, 2), fixedclipping_mod),
        ("ClientSideAdaptive", (0.1, 2), adaptiveclipping_mod),
    ],
)
def test_a_wrapper_that_needs_dense_replies_is_refused_with_the_reason(
    tmp_path, wrapper, arguments, mod
):
    def in_floats(message, context, call_next):  # Flower's clipping cannot scale an integer.
        reply = call_next(message, context)
        for arrays in (message.content["arrays"], reply.content["arrays"]):
            arrays.update({k: Array(a.numpy().astype("float32")) for k, a in arrays.items()})
        return reply

    inner = made(FlareStrategy, tmp_path)
    app = tiny_app.build([flare_mod, *([mod, in_floats] if mod else [])], tied=False)
    wrapped = getattr(flower, f"DifferentialPrivacy{wrapper}Clipping")(inner, *arguments)
    floats = ArrayRecord({k: v.float() for k, v in first_arrays().to_torch_state_dict().items()})
    grid = MemoryGrid(app, tmp_path, 2, {"steps": 2})
    with pytest.raises(FlareError, match="needs dense replies"):
        wrapped.start(grid, floats, 1, train_config=ConfigRecord({"lr": 0.04}))
    inner.close()


@pytest.mark.parametrize("eval_every", [None, 100])
def test_should_stop_sees_each_rounds_figures_and_ends_the_run(tmp_path, eval_every, monkeypatch):
    monkeypatch.setattr(evaluating, "QUICK", 0)  # Every score is then too slow to wait for.
    seen = {}

    def accuracy(round, arrays):
        return MetricRecord({"accuracy": tiny_app.score(tiny_app.loaded(arrays, tied=False))})

    def should_stop(round, result):
        scores = result.evaluate_metrics_serverapp, result.evaluate_metrics_clientapp
        seen[round] = len(result.train_metrics_clientapp), *(round in side for side in scores)
        return round == 4

    config = ConfigRecord({"lr": 0.04})
    for rounds in (2, 50):
        strategy = made(FlareStrategy, tmp_path, eval_every=eval_every)
        options = {"train_config": config, "evaluate_fn": accuracy, "should_stop": should_stop}
        result = strategy.start(app_grid(tmp_path), first_arrays(), rounds, **options)
    assert [*seen] == [1, 2, 3, 4] and seen[3] == (3, not eval_every, not eval_every)
    assert len(records(tmp_path / "run")) == 4
    saved = load_file(tmp_path / "run" / "model.safetensors")
    assert same(ArrayRecord(saved), result.arrays) and saved["1.running_mean"].any()


@pytest.mark.parametrize("wrapped", [False, True])
def test_patience_ends_a_strategys_run_and_publishes_the_best(tmp_path, wrapped):
    inner = made(FlareStrategy, tmp_path, TINY_TASK, eval_every=1, best="loss", patience=2)
    (Delegating(inner) if wrapped else inner).start(task_grid(tmp_path), ArrayRecord(), 12)
    inner.close()
    losses = [line["metrics"]["loss"] for line in records(tmp_path / "run")]
    with safe_open(tmp_path / "run" / "model.safetensors", "pt") as file:
        assert int(file.metadata()["round"]) == 1 + losses.index(max(losses))
    assert len(losses) < 12
