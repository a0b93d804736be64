import pytest

from flare_client.training.local_work import LocalWork
from flare_common.protocol.brief import settings_for
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings

PACED = TrainingSettings(steps=32, most_epochs=2, train_for="200s")


def steps_taken(settings, examples=10_000, step=0.0, loading=0.0, drawn=0):
    now = [0.0]
    work, steps = LocalWork(settings, lambda: now[0]), 0
    now[0] += loading
    for _ in work.limit(range(settings.steps), examples, drawn):
        now[0], steps = now[0] + step, steps + 1
    return steps


@pytest.mark.parametrize(("examples", "steps"), [(10_000, 32), (160, 10), (5, 4)])
def test_a_small_data_set_gets_few_steps(examples, steps):
    assert steps_taken(PACED, examples) == steps


@pytest.mark.parametrize(("step", "loading", "steps"), [(9, 0, 22), (9, 100, 11), (150, 0, 1)])
def test_a_slow_device_stops_before_the_step_that_would_be_late(step, loading, steps):
    assert steps_taken(PACED, step=step, loading=loading) == steps


@pytest.mark.parametrize(("passes", "steps"), [(40, 20), (80, 10), (4000, 4)])
def test_data_that_has_been_seen_often_gets_fewer(passes, steps):
    assert steps_taken(PACED, 320, drawn=320 * passes) == steps


def test_a_quick_pace_takes_nothing_from_the_usual_steps():
    assert steps_taken(PACED.model_copy(update={"train_for": 0.3}), step=0.5) == 4


def test_steps_that_are_asked_for_are_taken():
    assert steps_taken(TrainingSettings(steps=50), examples=5, step=1000) == 50
    told = settings_for(wire.Train(config='{"steps": 50}'), PACED)
    assert steps_taken(told, examples=5, step=1000) == 50
