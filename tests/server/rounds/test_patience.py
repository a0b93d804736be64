"""The settings `best` and `patience`."""

from dataclasses import replace

import pytest
from safetensors import safe_open

from flare_common.errors import FlareError
from flare_server.exporting.export import export
from flare_server.rounds.coordinator import Coordinator
from flare_server.status.reading import RunReader
from rigs import tiny_task

DICE = [0, 0.2, 0.5, 0.4, 0.9, 0.8, 0.9, 0.7, 0.6, 0.95, *[0.1] * 30]


def scripted(rig, *, on_devices=False):
    def metrics(model, batch):
        return {"dice": DICE[rig.run.round] if hasattr(rig, "run") else 0}

    data = {"test_data": None, "validation_data": tiny_task.test_data} if on_devices else {}
    rig.task = replace(rig.task, metrics=metrics, **data)
    for node in rig.devices:
        rig.boot(node)
    return rig


def published(rig):
    with safe_open(rig.run.folder / "model.safetensors", "pt") as file:
        return int(file.metadata()["round"])


def best_of(rig):
    return export(rig.run.folder, rig.folder / "best", "best")


@pytest.mark.parametrize(
    ("best", "expected"), [("dice", "round 9 (dice 0.95)"), ("-dice", "round 20 (dice 0.1)")]
)
def test_the_best_outlasts_thinning(rig, best, expected):
    scripted(rig).serve(rounds=20, eval_every=1, best=best).until()
    assert best_of(rig) == expected
    assert published(rig) == 20


def test_with_nothing_to_rank_by_the_latest_does_not_pass_for_the_best(rig):
    scripted(rig).serve(rounds=5, eval_every=1).until()
    with pytest.raises(FlareError, match=r"Cannot rank.*round 4: dice 0.9.*best=NAME"):
        best_of(rig)
    rig.serve(rounds=5, eval_every=1, best="dice").until()
    assert best_of(rig) == "round 4 (dice 0.9)"


@pytest.mark.parametrize("on_devices", [False, True])
@pytest.mark.parametrize("restart_after", [None, 5])
def test_patience_ends_the_run_for_good_and_publishes_the_best(rig, on_devices, restart_after):
    settings = {"rounds": 30, "eval_every": 1, "best": "dice", "patience": 3}
    scripted(rig, on_devices=on_devices)
    if restart_after:
        rig.serve(**settings).until(restart_after)
    assert rig.serve(**settings).until().run.round == 7
    assert all(map(rig.holds_the_model, rig.devices))
    lines = rig.records()
    assert rig.serve(nodes=[], **settings).until().run.complete
    assert (rig.records(), published(rig)) == (lines, 6)
    assert RunReader(rig.run.folder).read()["rounds"] == 7
    assert rig.serve(**settings | {"patience": 6}).until().run.round == 15
    assert published(rig) == 9


def test_patience_counts_the_lines_that_a_power_cut_took_from_the_file(rig):
    settings = {"rounds": 30, "eval_every": 1, "best": "dice", "patience": 3}
    scripted(rig).serve(**settings).until(6)
    lines = (path := rig.run.folder / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:3]))
    assert rig.serve(**settings).until().run.round == 7


def test_an_evaluation_that_ends_late_still_ends_the_run_on_a_scored_round(rig):
    rig.task = replace(rig.task, metrics=lambda model, batch: {"dice": 1})
    rig.serve(nodes=[], eval_every=2, best="dice", patience=1)
    rig.server = Coordinator(rig.run, lambda: rig.now, scores_beside=True)
    scorer, held = rig.server.scorer, []
    scorer.submit, submit = held.append, scorer.submit
    for node in rig.devices:
        rig.connect(node)
    rig.until(5)
    scorer.submit = submit
    for scoring in held:
        submit(scoring)
    last = rig.until().records()[-1]
    scorer.close()
    assert last["round"] == rig.run.settings.rounds > 5
    assert last["metrics"] == {"dice": 1}


def test_evaluations_that_lack_devices_do_not_use_patience_up(rig):
    scripted(rig, on_devices=True)
    for node in (0, 1):
        rig.devices[node].objection = lambda round: "it is night" if round > 5 else ""
    rig.serve(rounds=12, eval_every=1, best="dice", patience=3, absence="1s").until()
    assert (rig.run.round, published(rig)) == (12, 4)


@pytest.mark.parametrize(
    ("on_devices", "settings", "rounds", "message"),
    [
        (False, {"best": "Dice"}, 0, "best is 'Dice'.*Did you mean 'dice'"),
        (False, {"best": "-iou"}, 1, "best is 'iou'.*Choose from: dice"),
        (True, {"best": "dise"}, 1, "Did you mean 'dice'"),
        (False, {"patience": 2}, 1, "patience needs a figure to watch, out of: dice"),
    ],
)
def test_a_slip_in_best_is_an_error_as_soon_as_it_can_be_known(
    rig, on_devices, settings, rounds, message
):
    with pytest.raises(FlareError, match=message):
        scripted(rig, on_devices=on_devices).serve(rounds=9, eval_every=1, **settings).until()
    assert rig.run.round == rounds
    assert rig.serve(rounds=9, eval_every=1, best="dice").until().run.complete


def test_patience_with_no_data_to_score_is_refused(rig):
    rig.task = replace(rig.task, test_data=None)
    with pytest.raises(FlareError, match="Add test_data or validation_data"):
        rig.serve(patience=2)


def test_devices_that_rest_when_patience_ends_the_run_still_get_the_final_model(rig):
    settings = {"rounds": 30, "eval_every": 1, "best": "dice", "patience": 3, "every": "30m"}
    scripted(rig, on_devices=True).serve(**settings)
    rig.until(lambda: rig.run.round == 7 and rig.requests[-1][1].HasField("validate"))
    rest = rig.requests[-1][1].rest
    assert rest > 1700
    rig.until(lambda: rig.record_of(0) in rig.server.poller.polls.current.answers)
    rig.disconnect(0)
    back_at = rig.now + rest
    rig.until(lambda: rig.run.complete and rig.server.wake_at > back_at)
    assert not rig.server.done
    assert published(rig) == 6
    rig.now = back_at
    rig.connect(0)
    assert rig.until().record_of(0).finished == 7


def test_patience_does_not_complete_a_run_that_has_exploded(rig):
    def exploding(node, reply):
        if reply.HasField("update") and rig.run.round >= 6:
            reply.update.loss = 1e9
        return reply

    scripted(rig).tamper = exploding
    with pytest.raises(FlareError, match="diverged in round 7"):
        rig.serve(rounds=30, eval_every=1, best="dice", patience=3).until()
    assert (published(rig), rig.run.kept.rounds()[-1]) == (6, 6)
