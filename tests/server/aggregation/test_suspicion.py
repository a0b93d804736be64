"""Devices that train, some of them on wrong data, and what the server makes of them."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from flare_common import codec
from flare_common.model.entries import Entries
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.task import load_task
from flare_server.status.page import view_of
from flare_server.status.prometheus import exposition
from flare_server.status.reading import RunReader
from flare_server.status.text import as_text
from rigs.deployment import TINY_TASK
from rigs.faults import with_fault
from rigs.rig import Rig

CLASSES, FEATURES = 6, 40


def clouds(labels_of=lambda site: range(CLASSES), gains=1):
    """Classes that overlap, so that the loss stays well above zero."""
    centres = 0.5 * torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(99))

    def points(labels, count, seed):
        generator = torch.Generator().manual_seed(seed)
        labels = torch.tensor(labels)[torch.randint(len(labels), (count,), generator=generator)]
        noise = torch.randn(count, FEATURES, generator=generator)
        return TensorDataset(gains * (centres[labels] + noise), labels)

    return replace(
        load_task(str(TINY_TASK)),
        model=lambda site: nn.Sequential(
            nn.Linear(FEATURES, 96), nn.ReLU(), nn.Linear(96, CLASSES)
        ),
        train_data=lambda site: points(labels_of(site), 400, 1 + site.index),
        test_data=lambda site: points(range(CLASSES), 1000, 0),
    )


def faulty(fault, devices=(0,)):
    return with_fault(clouds(), fault, devices, CLASSES)


def suspects(rig):
    return {node: d.suspicion for node in rig.devices if (d := rig.record_of(node)).suspicion}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("shifted", "misfit"), ("random", "misfit"), ("times 10", "data scale")],
)
def test_a_device_with_wrong_data_is_named_wherever_an_operator_looks(
    tmp_path, caplog, fault, reason
):
    with Rig(tmp_path, 5, faulty(fault)) as rig:
        rig.serve(rounds=100).until(lambda: rig.run.round and suspects(rig)).stop()
        assert suspects(rig) == {0: reason} and rig.run.round < 50
    reader = RunReader(rig.run.folder)
    status = reader.read()
    first, *others = status["devices"]
    assert (first["name"], first["state"], status["in_trouble"]) == ("device-0", "suspect", 1)
    assert reason != "misfit" or first["loss"] > 3 * max(device["loss"] for device in others)
    assert "SUSPECT" in as_text(status) and first["remark"] in as_text(status)
    assert "device-0" in view_of(status, reader.history)["notices"][-1]
    series = f'flare_device_suspect{{device="device-0",id="{first["id"]}",reason="{reason}"}} 1.0'
    assert series in exposition(status).decode()
    assert "Device device-0 is suspect" in caplog.text


@pytest.mark.parametrize("reason", ["noise", "oversized"])
def test_a_device_with_wrong_updates_is_named_though_its_loss_is_sound(tmp_path, reason):
    draw = np.random.default_rng(0)

    def tamper(node, reply):
        if node == 0 and reply.HasField("update"):
            size = rig.run.layout.size
            sent = codec.decode(reply.update.payload, size)
            where = np.sort(draw.choice(size, len(sent), replace=False))
            wrong = Entries(where, sent.values)
            if reason == "oversized":
                wrong = Entries(sent.indices, 10 * sent.values)
            reply.update.payload, _ = codec.encode_within(wrong.indices, wrong.values, size, 128)
        return reply

    uneven = clouds(
        gains=0.8 ** torch.arange(FEATURES)
    )  # As in real data, some inputs matter most.
    with Rig(tmp_path, 4, uneven) as rig:
        rig.tamper = tamper
        rig.serve(rounds=40).until(lambda: rig.run.round and suspects(rig))
        assert suspects(rig) == {0: reason}


@pytest.mark.parametrize(
    "labels_of",
    [
        lambda site: [site.index],
        lambda site: [site.index, (site.index + 1) % CLASSES],
        lambda site: range(2, CLASSES) if site.index else [0, 1],
    ],
    ids=["one label each", "two labels each", "one device alone holds two labels"],
)
def test_honest_skew_is_never_named(tmp_path, caplog, labels_of):
    with Rig(tmp_path, CLASSES, clouds(labels_of)) as rig:
        rig.serve(rounds=50).until()
        assert rig.records()[-1]["metrics"]["accuracy"] > 0.8
    assert "suspect" not in caplog.text


def test_three_mislabelled_devices_of_ten_cost_little(tmp_path):
    def accuracy(name, task, **settings):
        with Rig(tmp_path / name, 10, task) as rig:
            return rig.serve(rounds=55, **settings).until().records()[-1]["metrics"]["accuracy"]

    clean, wrong = accuracy("clean", clouds()), faulty("shifted", range(3))
    assert accuracy("undefended", wrong, suspect_weight=1) < clean - 0.05
    assert accuracy("default", wrong) > clean - 0.02


def test_a_baseline_names_a_device_but_keeps_its_weight(tmp_path):
    with Rig(tmp_path, 4, faulty("shifted")) as rig:
        rig.serve(rounds=40, algorithm="ec", density=0.1).until()
        assert suspects(rig) == {0: "misfit"}
        assert [update.weight for update in rig.run.journal.updates(40)] == [1] * 4


def test_a_device_that_goes_wrong_loses_weight_until_it_is_mended(tmp_path):
    def weights_after(task, round):
        rig.disconnect(0)
        rig.boot(0, task)
        rig.connect(0)
        return sorted(update.weight for update in rig.until(round).run.journal.updates(round))

    with Rig(tmp_path, 4, clouds()) as rig:
        rig.serve(rounds=110).until(40)
        assert weights_after(faulty("shifted"), 75) == [0.1, 1, 1, 1]
        assert weights_after(clouds(), 90) == [1] * 4
        assert not suspects(rig.until())


def test_in_a_run_from_a_trained_model_a_misfit_is_named_but_keeps_its_weight(tmp_path):
    with Rig(tmp_path, 4, clouds()) as rig:
        init = rig.serve("first", rounds=30).until().run.folder / "model.safetensors"
        rig.boot(0, faulty("shifted"))
        rig.serve("second", rounds=25, init=init).until()
        assert suspects(rig) == {0: "misfit"} and not rig.record_of(0).discounted


def test_neither_restarts_nor_the_order_of_arrival_change_a_bit(tmp_path):
    ends, draw = [], random.Random(0)
    for name, stops in (("plain", ()), ("disturbed", (15, 28, 38))):
        with Rig(tmp_path / name, 4, faulty("shifted")) as rig:
            for stop in (*stops, None):
                order = draw.sample(range(4), 4)
                rig.seconds = {node: 0.1 * (1 + at) for at, node in enumerate(order)}
                rig.serve(nodes=order, rounds=45).until(stop)
            assert rig.record_of(0).discounted
            ends.append((rig.run.model.digest, [rig.record_of(n).evidence for n in range(4)]))
    assert ends[0] == ends[1]


def test_the_clues_cost_at_most_four_bytes(tmp_path):
    extra = []

    def weigh(node, reply):
        if reply.HasField("update"):
            plain = wire.Reply.FromString(reply.SerializeToString())
            plain.update.start_loss = plain.update.data_scale = 0
            extra.append(reply.ByteSize() - plain.ByteSize())
        return reply

    with Rig(tmp_path, 3, faulty("times 255")) as rig:
        rig.tamper = weigh
        rig.serve(rounds=5).until()
    assert max(extra) == 4
