import re
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flare_common.codec import (
    MAX_SIZE,
    PayloadError,
    capacity,
    decode,
    decode_many,
    encode_floats,
    encode_within,
    floats_limit,
)
from flare_common.codec.bits import BLOCK
from flare_common.model.entries import Entries
from tests.common.codec.reference import check_against_reference, plain, reference_decode

CNN = 582_026
seeded = settings(derandomize=True, deadline=None, max_examples=150)
finite = st.floats(width=32, allow_nan=False, allow_infinity=False)


def entries(indices, values):
    indices = None if indices is None else np.array(indices, np.int64)
    return Entries(indices, np.array(values, np.float32))


def scattered(size, count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.choice(size, count, replace=False), rng.standard_normal(count, np.float32)


@st.composite
def candidates(draw):
    """A model's size, distinct indices in no order, some of them in runs, and their values."""
    size = draw(st.integers(1, 200) | st.integers(1, MAX_SIZE) | st.just(MAX_SIZE))
    starts = st.integers(0, size - 1) | st.just(size - 1)
    runs = draw(st.lists(st.tuples(starts, st.integers(1, 20)), min_size=1, max_size=25))
    covered = {index for start, run in runs for index in range(start, min(start + run, size))}
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    values = rng.choice(draw(st.lists(finite.filter(bool), min_size=1)), len(covered))
    return size, rng.permutation(sorted(covered)), values.astype(np.float32)


def documented_vectors():
    page = (Path(__file__).parents[3] / "docs/reference/codec.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\w+) \| (\d+) \| `([0-9a-f]+)` \|(.*)\|$", page, re.MULTILINE)
    assert {row[0] for row in rows} == {"dense", "floats", "signs", "levels", "refused"}
    return [(kind, int(size), bytes.fromhex(text), rest) for kind, size, text, rest in rows]


def test_the_documented_vectors_hold():
    for kind, size, payload, rest in documented_vectors():
        assert check_against_reference([payload], size) == (kind != "refused")
        if kind == "refused":
            continue
        indices, values = (cell.split() for cell in rest.split("|"))
        expected = entries(None if kind == "dense" else indices, values)
        assert plain(decode(payload, size)) == plain(expected)
        if kind == "levels":
            continue  # An encoder may choose any step.
        if kind == "signs":
            assert encode_within(expected.indices, expected.values, size, 1000)[0] == payload
        else:
            assert encode_floats(expected, size) == payload


@seeded
@given(candidates())
def test_floats_come_back_exactly_and_within_their_limit(case):
    size, indices, values = case
    sent = Entries(np.sort(indices), values)
    payload = encode_floats(sent, size)
    assert plain(decode(payload, size)) == reference_decode(payload, size) == plain(sent)
    assert len(payload) <= floats_limit(len(sent), size) <= floats_limit(len(sent) + 1, size)


@seeded
@given(st.lists(finite, min_size=1))
def test_dense_floats_come_back_exactly_and_within_their_limit(values):
    sent = entries(None, values)
    payload = encode_floats(sent, len(sent))
    assert plain(decode(payload, len(sent))) == plain(sent)
    assert len(payload) == 1 + 4 * len(sent) <= floats_limit(len(sent), len(sent))


@pytest.mark.parametrize("stride", [1, 2, 3, 5, 129, 193, 1025])
def test_the_float_limit_is_close_for_evenly_spread_indices(stride):
    indices = np.arange(stride // 2, CNN, stride)
    length = len(encode_floats(entries(indices, np.ones(len(indices))), CNN))
    assert length <= floats_limit(len(indices), CNN) <= 1.12 * length


def left_over(indices, values, sent):
    """The share of the candidates' norm that the payload does not carry."""
    left = values[np.argsort(indices)].astype(np.float64)
    whole = np.linalg.norm(left)
    left[np.searchsorted(np.sort(indices), sent.indices)] -= sent.values
    return np.linalg.norm(left) / whole


@seeded
@given(candidates(), st.integers(0, 600))
def test_what_is_sent_fits_and_decodes_as_promised_and_leaves_less_than_there_was(case, budget):
    size, indices, values = case
    payload, sent = encode_within(indices, values, size, budget)
    assert len(payload) <= budget
    assert plain(decode(payload, size)) == reference_decode(payload, size) == plain(sent)
    assert len(sent) or budget < 8
    assert set(sent.indices) <= set(indices)
    if len(sent) and np.abs(values).min() > 1e-30:
        assert left_over(indices, values, sent) <= 1


@pytest.mark.parametrize("power", [1, 3])
@pytest.mark.parametrize("size", [100, 5000])
def test_more_bytes_leave_less_error_until_next_to_none_is_left(size, power):
    values = np.random.default_rng(size).standard_normal(size, np.float32) ** power
    indices = np.argsort(-np.abs(values))
    errors = []
    for budget in np.geomspace(16, 2 * size, 9).astype(int):
        payload, sent = encode_within(indices, values[indices], size, budget)
        errors.append(left_over(indices, values[indices], sent))
        assert len(payload) > 0.96 * budget - 3 or errors[-1] < 0.005
    assert all(less < max(more, 0.005) for more, less in pairwise(errors))
    assert errors[-1] < 0.005


@pytest.mark.parametrize("scale", [2.0**-60, 2.0**60])
def test_the_values_unit_changes_only_the_magnitude(scale):
    indices, values = scattered(1000, 300)
    _, sent = encode_within(indices, values, 1000, 200)
    _, scaled = encode_within(indices, values * np.float32(scale), 1000, 200)
    assert plain(scaled) == plain(Entries(sent.indices, sent.values * np.float32(scale)))


@pytest.mark.parametrize("size", [CNN, 360_000_000])
@pytest.mark.parametrize("budget", [16, 112, 3000, 60_000])
def test_the_capacity_is_enough_to_fill_the_budget(size, budget):
    count = capacity(size, budget)
    assert count <= 8 * budget
    payload, sent = encode_within(*scattered(size, count), size, budget)
    assert budget - max(6, 0.02 * budget) <= len(payload) <= budget
    assert plain(decode(payload, size)) == plain(sent)


@pytest.mark.parametrize("size", [1, 2, 1000, 3 * BLOCK + 1])
def test_two_bytes_a_weight_send_every_weight(size):
    budget = 2 * size + 7
    assert capacity(size, budget) == size
    indices, values = scattered(size, size)
    payload, _ = encode_within(indices, values + np.sign(values), size, budget)
    assert np.array_equal(decode(payload, size).indices, np.arange(size))


@pytest.mark.parametrize("count", [BLOCK // 3, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 5])
def test_updates_of_several_blocks_follow_the_format(count):
    indices, values = scattered(CNN, count)
    payload, sent = encode_within(indices, values + np.sign(values), CNN, 10**6)
    assert len(sent) == count
    assert reference_decode(payload, CNN) == plain(sent) == plain(decode(payload, CNN))


@pytest.mark.parametrize("density", [0.0001, 0.01, 0.1, 0.5])
def test_scattered_indices_cost_little_more_than_their_entropy(density):
    count = int(density * CNN)
    indices, values = scattered(CNN, count)
    payload, _ = encode_within(indices, np.sign(values), CNN, 10**6)
    entropy = np.log2((CNN - np.arange(count)) / (count - np.arange(count))).sum()
    assert 8 * (len(payload) - 4) - count < entropy + 0.5 * count


def test_nothing_is_the_empty_payload():
    nothing = entries([], [])
    assert encode_floats(nothing, CNN) == b""
    assert encode_within(nothing.indices, nothing.values, CNN, 100)[0] == b""
    assert plain(decode(b"", CNN)) == ([], [], None)
    assert floats_limit(0, CNN) == 0


@pytest.mark.parametrize(
    ("indices", "values"),
    [([1, 1], [1, 1]), ([-1], [1]), ([10], [1]), ([1], [np.nan]), ([1, 2], [1, -np.inf])],
)
def test_the_encoders_refuse_what_no_payload_can_say(indices, values):
    bad = entries(indices, values)
    with pytest.raises(PayloadError):
        encode_floats(bad, 10)
    with pytest.raises(PayloadError):
        encode_within(bad.indices, bad.values, 10, 100)


@pytest.mark.parametrize(
    ("indices", "size"), [([2, 1], 10), ([1], 10), (None, 3), ([1, 2], MAX_SIZE + 1)]
)
def test_floats_must_be_in_order_and_match_the_model(indices, size):
    with pytest.raises(PayloadError):
        encode_floats(entries(indices, [1, 1]), size)


def valid_payloads(size):
    indices, values = scattered(size, min(size, 100))
    signs, _ = encode_within(indices, np.sign(values), size, 112)
    levels, sent = encode_within(indices, values, size, 112, note=0.5)
    dense = [encode_floats(Entries(None, values), size)] if size == len(values) else []
    return [signs, levels, encode_floats(sent, size), *dense]


@pytest.mark.parametrize("size", [1, 40, 1000, CNN, MAX_SIZE])
def test_every_truncation_and_extension_is_refused(size):
    for payload in valid_payloads(size):
        cut = [payload[:length] for length in range(1, len(payload))]
        longer = [payload + tail for tail in (b"\0", b"\xff", bytes(4), payload)]
        assert all(isinstance(result, PayloadError) for result in decode_many(cut + longer, size))


@pytest.mark.parametrize("size", [1, 40, 1000, CNN, MAX_SIZE])
def test_damaged_payloads_are_judged_alone_and_as_the_format_says(size):
    rng = np.random.default_rng(size)
    payloads = [rng.bytes(rng.integers(12)) for _ in range(300)]
    for payload in valid_payloads(size) * 200:
        damaged = bytearray(payload)
        for _ in range(rng.integers(3)):
            damaged[rng.integers(len(damaged))] ^= rng.integers(256)
        payloads.append(bytes(damaged))
    assert 100 < check_against_reference(payloads, size) < len(payloads) - 100


@pytest.mark.parametrize("kind", [1, 2, 3, 6])
@pytest.mark.parametrize("zeros", [0, 14, 26, 40, 200])
def test_a_huge_declared_count_allocates_nothing(kind, zeros):
    payload = (kind | 0b1111111 << (3 + zeros)).to_bytes(32, "little")[: 2 + zeros // 2]
    tracemalloc.start()
    try:
        with pytest.raises(PayloadError):
            decode(payload, MAX_SIZE)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("first", [1, 3])
def test_the_densest_payload_takes_memory_in_proportion_to_its_length(first):
    count = 2**16  # a power of two has the most padding in the decoder's tree
    values = np.r_[first, np.ones(count - 1)].astype(np.float32)
    payload, _ = encode_within(np.arange(count), values, 64 * count, count // 8 + 100)
    tracemalloc.start()
    try:
        assert len(decode(payload, 64 * count)) == count
        assert tracemalloc.get_traced_memory()[1] < 512 * len(payload)
    finally:
        tracemalloc.stop()


@seeded
@given(candidates(), st.floats(-1, 1), st.integers(9, 100))
def test_a_note_travels_inside_the_budget(case, note, budget):
    size, indices, values = case
    payload, sent = encode_within(indices, values, size, budget, note=note)
    assert 0 < len(payload) <= budget
    assert reference_decode(payload, size) == plain(decode(payload, size)) == plain(sent)
    assert sent.note == pytest.approx(note, abs=1 / 64)
