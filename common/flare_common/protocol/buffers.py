"""Buffers on the wire. Nothing is lost there, but rounded norm statistics take a byte each."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flare_common.model.layout import Layout
from flare_common.protocol.byte_codes import APART, Codes, deflate, inflate
from flare_common.protocol.wire import round_pb2 as wire

FEW_STATISTICS = 256
"""So many cost little, and are left as they are."""
STEPS_IN_A_DEVIATION = 32
DROPPED_BITS = 19
"""Of a variance's 23, which leaves its root within 1.6%."""

Floats = NDArray[np.float32]


def rounded(buffers: Mapping[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """With each norm layer's mean and variance as near as a byte gets them."""
    result = dict(buffers)
    for names in _norms(layout, buffers):
        mean, variance = (_floats(buffers[name]) for name in names)
        centre = _centre(variance)
        codes = _variance_codes(variance, centre)
        variance = np.where(codes == APART, variance, _variances(codes, centre))
        codes = _mean_codes(mean, variance)
        mean = np.where(codes == APART, mean, _means(codes, variance))
        for name, values in zip(names, (mean, variance), strict=True):
            result[name] = torch.from_numpy(values).view(buffers[name].shape)
    return result


def write_buffers(buffers: Mapping[str, Tensor], layout: Layout) -> wire.Buffers:
    places = {spec.name: place for place, spec in enumerate(layout.travelling) if spec.size}
    data = {
        name: buffers[name].cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
        for name in places
        if name in buffers
    }
    message, all_codes = wire.Buffers(), []
    for mean_name, variance_name in _norms(layout, buffers):
        mean, variance = _floats(buffers[mean_name]), _floats(buffers[variance_name])
        centre = _centre(variance)
        codes = np.concatenate([_variance_codes(variance, centre), _mean_codes(mean, variance)])
        of_variance, of_mean = np.split(codes, 2)
        given = np.concatenate([variance, mean])
        coded = np.concatenate([_variances(of_variance, centre), _means(of_mean, variance)])
        codes[coded.view("u4") != given.view("u4")] = APART
        if np.mean(codes == APART) < 0.5:
            del data[mean_name], data[variance_name]
            apart = given[codes == APART].tobytes()
            message.norms.add(mean=places[mean_name], centre=centre, apart=apart)
            all_codes.append(codes)
    message.tensors.update({places[name]: values for name, values in data.items()})
    message.codes = deflate(np.concatenate(all_codes)) if all_codes else b""
    return message


def read_buffers(message: wire.Buffers, layout: Layout) -> dict[str, Tensor]:
    buffers = {}
    for position, data in (*message.tensors.items(), *_decoded(message, layout)):
        if position >= len(layout.travelling):
            raise ValueError("the model has no such buffer")
        spec = layout.travelling[position]
        if len(data) != spec.held_bytes:
            raise ValueError(f"the buffer {spec.name} has the wrong length")
        tensor = torch.frombuffer(bytearray(data), dtype=spec.torch_dtype).view(spec.shape)
        if not tensor.isfinite().all() or (spec.name.endswith("running_var") and tensor.min() < 0):
            raise ValueError(f"the buffer {spec.name} holds impossible values")
        buffers[spec.name] = tensor
    return buffers


def payload_bytes(message: wire.Buffers) -> int:
    apart = sum(len(norm.apart) for norm in message.norms)
    return sum(map(len, message.tensors.values())) + len(message.codes) + apart


def usual_bytes(layout: Layout) -> int:
    """About what one message of all the buffers takes."""
    sizes = {spec.name: spec.size for spec in layout.travelling}
    coded = sum(2 * sizes[mean] for mean, _ in _norms(layout, sizes))
    return sum(spec.held_bytes + 6 for spec in layout.travelling) - 3 * coded


def _decoded(message: wire.Buffers, layout: Layout) -> Iterator[tuple[int, bytes]]:
    if not message.norms:
        return
    specs = layout.travelling
    places = {spec.name: place for place, spec in enumerate(specs)}
    partners = {places[mean]: places[variance] for mean, variance in _norms(layout, places)}
    named = [norm.mean for norm in message.norms]
    if len({*named} & partners.keys()) < len(named):
        raise ValueError("the model has no such norm layer")
    ends = np.cumsum([2 * specs[place].size for place in named])
    all_codes = np.split(inflate(message.codes, int(ends[-1])), ends[:-1])
    for norm, codes in zip(message.norms, all_codes, strict=True):
        if len(norm.apart) != 4 * np.sum(codes == APART):
            raise ValueError(f"the buffer {specs[norm.mean].name} has the wrong length")
        of_variance, of_mean = np.split(codes, 2)
        apart = np.split(np.frombuffer(norm.apart, "<f4"), [np.sum(of_variance == APART)])
        variance = _variances(of_variance, norm.centre)
        variance[of_variance == APART] = apart[0]
        mean = _means(of_mean, variance)
        mean[of_mean == APART] = apart[1]
        yield from ((norm.mean, mean.tobytes()), (partners[norm.mean], variance.tobytes()))


def _norms(layout: Layout, held: Mapping[str, object]) -> list[tuple[str, str]]:
    """The names of each mean and variance that go as codes."""
    specs = [spec for spec in layout.travelling if spec.dtype == "float32" and spec.size]
    shapes = {spec.name: spec.shape for spec in specs}
    pairs = [
        (spec, variance)
        for spec in specs
        if spec.name.endswith("running_mean")
        and shapes.get(variance := spec.name.removesuffix("mean") + "var") == spec.shape
    ]
    if sum(2 * mean.size for mean, _ in pairs) <= FEW_STATISTICS:
        return []
    return [
        (mean.name, variance) for mean, variance in pairs if {mean.name, variance} <= held.keys()
    ]


def _leading_bits(variance: Floats) -> NDArray[np.int64]:
    """A float's own bits are nearly its logarithm, and the same on every processor."""
    return (variance.view("u4").astype(np.int64) + (1 << DROPPED_BITS - 1)) >> DROPPED_BITS


def _centre(variance: Floats) -> int:
    return int(np.sort(_leading_bits(variance))[len(variance) // 2])


def _variance_codes(variance: Floats, centre: int) -> Codes:
    usual = (variance > 1e-30) & (variance < 1e30)
    return _as_codes(np.where(usual, _leading_bits(variance) - centre, APART))


def _variances(codes: Codes, centre: int) -> Floats:
    return ((codes.astype(np.int64) + centre) << DROPPED_BITS).astype("<u4").view("<f4")


@np.errstate(all="ignore")
def _mean_codes(mean: Floats, variance: Floats) -> Codes:
    return _as_codes(np.rint(mean / (np.sqrt(variance) / STEPS_IN_A_DEVIATION)))


@np.errstate(all="ignore")
def _means(codes: Codes, variance: Floats) -> Floats:
    return np.asarray(codes.astype("<f4") * (np.sqrt(variance) / STEPS_IN_A_DEVIATION))


def _as_codes(steps: NDArray[np.int64] | Floats) -> Codes:
    return np.where(np.abs(steps) <= 127, steps, APART).astype(np.int8)


def _floats(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().reshape(-1).contiguous().numpy()
