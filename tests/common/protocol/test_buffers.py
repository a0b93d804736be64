from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from flare_common.model.weights import Weights
from flare_common.protocol.buffers import read_buffers, rounded, usual_bytes, write_buffers
from flare_common.protocol.wire import round_pb2 as wire
from rigs import tiny_task
from rigs.rig import Rig

WIDTH = 600
LAYOUT = Weights(nn.Sequential(nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH))).layout


def statistics(seed, scale=1.0, offset=0.0):
    generator = torch.Generator().manual_seed(seed)
    buffers = {"0.num_batches_tracked": torch.tensor(8)}
    for layer in "01":
        deviation = scale * torch.randn(WIDTH, generator=generator).mul(0.4).exp()
        buffers[f"{layer}.running_var"] = deviation**2
        mean = torch.randn(WIDTH, generator=generator) + offset
        buffers[f"{layer}.running_mean"] = mean * deviation
    return buffers


def arrives_whole(buffers):
    sent = write_buffers(buffers, LAYOUT).SerializeToString()
    read = read_buffers(wire.Buffers.FromString(sent), LAYOUT)
    assert {k: v.numpy().tobytes() for k, v in read.items()} == {
        k: v.numpy().tobytes() for k, v in buffers.items()
    }
    return len(sent)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e7, 0), (1, 3), (1, 1e5)])
def test_rounding_changes_what_a_layer_computes_little_at_any_scale(scale, offset):
    exact = statistics(0, scale, offset)
    near = rounded(exact, LAYOUT)
    deviation = exact["0.running_var"].sqrt()
    assert (near["0.running_var"].sqrt() / deviation - 1).abs().max() < 0.016
    assert ((near["0.running_mean"] - exact["0.running_mean"]) / deviation).abs().max() < 0.016
    size = arrives_whole(near)
    assert offset or 0.8 * usual_bytes(LAYOUT) < size < 4 * WIDTH


@pytest.mark.parametrize("seed", range(10))
def test_the_wire_loses_nothing_whatever_the_values_and_is_never_much_larger(seed):
    buffers, random = statistics(seed), np.random.default_rng(seed)
    odd = torch.tensor([0, 1e-45, 1e-31, 3e38, 1e9])
    for name in ("0.running_var", "0.running_mean", "1.running_var"):
        places = random.choice(WIDTH, WIDTH * seed // 10)
        buffers[name][places] = odd[random.choice(len(odd), len(places))]
    if seed % 3 == 0:
        del buffers["1.running_mean"]
    for values in (buffers, rounded(buffers, LAYOUT)):
        assert arrives_whole(values) < 16 * WIDTH + 50


def test_a_few_statistics_stay_exact():
    layout = Weights(nn.Sequential(nn.BatchNorm1d(128))).layout
    exact = {"0.running_mean": torch.randn(128), "0.running_var": torch.rand(128)}
    assert all(value.equal(exact[name]) for name, value in rounded(exact, layout).items())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda message: setattr(message, "codes", message.codes[:-9]),
        lambda message: setattr(message, "codes", b"\xff" * 9),
        lambda message: setattr(message.norms[0], "mean", 99),
        lambda message: setattr(message.norms[0], "mean", message.norms[1].mean),
        lambda message: setattr(message.norms[0], "apart", b"1234567"),
        lambda message: setattr(message.norms[0], "centre", 4080),
        lambda message: setattr(message.norms[0], "centre", 6000),
    ],
)
def test_codes_that_make_no_sense_are_refused(spoil):
    spoil(message := write_buffers(rounded(statistics(0), LAYOUT), LAYOUT))
    with pytest.raises(ValueError, match=r"codes|norm layer|buffer"):
        read_buffers(message, LAYOUT)


def test_devices_score_and_export_the_very_statistics_that_are_published(tmp_path):
    def model(site):
        first = nn.Linear(tiny_task.FEATURES, WIDTH)
        return nn.Sequential(first, nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, 3))

    with Rig(tmp_path) as rig:
        rig.task = replace(rig.task, model=model, validation_data=rig.task.test_data)
        for node in range(3):
            rig.boot(node, export=tmp_path / f"{node}.safetensors")
        reports = []
        rig.tamper = lambda node, reply: reports.append(reply.buffers) or reply
        rig.serve(rounds=2, eval_every=1).until()
        published = load_file(rig.run.folder / "model.safetensors")
        exported = load_file(tmp_path / "0.safetensors")
        assert all(exported[name].equal(published[name]) for name in published)
        assert not published["1.running_var"].eq(1).all()
        before_the_end = [request.buffers for _, request in rig.requests if request.round < 2]
        for messages in (reports, before_the_end):
            assert WIDTH < max(message.ByteSize() for message in messages) < 2 * WIDTH
