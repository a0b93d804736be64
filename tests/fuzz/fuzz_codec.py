"""Coverage-guided fuzzing of the decoder against the plain one in the tests. Run by hand:

    uv pip install -p .venv atheris
    for run in 1 2 3 4 5; do
        .venv/bin/python -m tests.fuzz.fuzz_codec build/corpus \\
            -max_total_time=120 -rss_limit_mb=512 -timeout=5 || break
    done

The runs are short and share a corpus because atheris 3.0 never frees the array that a numpy
comparison returns, so one long run reaches the memory cap by itself.

An input is one byte that picks the model's size, then payloads with a separator between them.
"""

import sys
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["flare_common.codec"]):
    from flare_common.codec import MAX_SIZE, encode_floats, encode_within

from flare_common.model.entries import Entries
from tests.common.codec.reference import check_against_reference

SIZES = [1, 2, 3, 7, 64, 65, 1000, 582_026, 360_000_000, 2**32, MAX_SIZE]
SEPARATOR = b"\xa5|\x5a"


def check(data):
    if data:
        check_against_reference(data[1:].split(SEPARATOR), SIZES[data[0] % len(SIZES)])


def valid_inputs():
    rng = np.random.default_rng(0)
    for choice, size in enumerate(SIZES):
        indices = rng.choice(size, min(size, 300), replace=False)
        values = rng.standard_normal(len(indices), np.float32)
        for budget in (5, 16, 128, 400):
            levels, entries = encode_within(indices, values, size, budget, note=0.5)
            signs, _ = encode_within(indices, np.sign(values), size, budget)
            floats = encode_floats(entries, size)
            for payloads in ([signs], [levels], [floats], [signs, levels, floats, levels]):
                yield bytes([choice]) + SEPARATOR.join(payloads)
        if size == len(values):
            yield bytes([choice]) + encode_floats(Entries(None, values), size)


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(valid_inputs()):
        (corpus / f"valid-{number}").write_bytes(data)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
