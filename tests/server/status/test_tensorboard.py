import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flare_common.errors import FlareError
from flare_server.progress import watched
from rigs.made_up_run import record


def test_a_resumed_run_has_each_round_once(tmp_path):
    for rounds in ([1, 2, 3], [3, 4]):
        with watched(tmp_path, 4, "off", tensorboard=True) as on_round:
            for round in rounds:
                on_round(record(round, metrics={"accuracy": round / 4, "loss": None}))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    found = [(event.step, event.value) for event in events.Scalars("evaluation/accuracy")]
    assert found == [(1, 0.25), (2, 0.5), (3, 0.75), (4, 1)]


def test_without_the_library_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    refusal = pytest.raises(FlareError, match=r"flare-fl\[tensorboard\]")
    with refusal, watched(tmp_path, 4, "off", tensorboard=True):
        pass
