import json

import pytest

from flare_common.flower.app_terms import AppTerms, write_config
from flare_common.protocol.brief import settings_for
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import TrainingSettings
from rigs.rig import Rig


def configured(rig, **config):
    def answer(frame, plain):
        request = wire.Request.FromString(frame)
        if request.HasField("train"):
            request.train.config = json.dumps(config)
        return plain(request.SerializeToString())

    for device in rig.devices.values():
        device.answer = lambda frame, plain=device.answer: answer(frame, plain)
    return rig


def test_a_requests_config_trains_as_the_same_settings_do(tmp_path):
    with Rig(tmp_path / "a") as asked, Rig(tmp_path / "b") as told:
        configured(asked, lr=0.03, steps=2, clip=None).serve(rounds=3, clip=0.01).until()
        told.serve(rounds=3, lr=0.03, steps=2).until()
        assert asked.devices[0].run.replica.digest == told.devices[0].run.replica.digest
        assert asked.devices[0].run.settings.lr is None


@pytest.mark.parametrize("config", [{"lr": -1}, {"seed": 3}, {"rate": 1}])
def test_a_bad_config_is_a_failure_that_names_the_key(rig, config):
    replies = []
    rig.tamper = lambda node, reply: replies.append(reply) or reply
    configured(rig, **config).serve().until(lambda: any(r.failure.text for r in replies))
    assert next(iter(config)) in replies[-1].failure.text


def test_an_apps_config_is_changed_for_one_kind_of_job():
    terms = AppTerms(train_config={"a": 1, "b": 2}, evaluate_config={"a": 1})
    settings, config = TrainingSettings(app=terms.write()), write_config({"a": None, "c": b"\1"})
    train = AppTerms.read(settings_for(wire.Train(config=config), settings).app)
    assert (train.train_config, train.evaluate_config) == ({"b": 2, "c": b"\1"}, {"a": 1})
    validate = AppTerms.read(settings_for(wire.Validate(config=config), settings).app)
    assert (validate.train_config, validate.evaluate_config) == (terms.train_config, {"c": b"\1"})
