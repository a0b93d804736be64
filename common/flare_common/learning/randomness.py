"""The global random generators, which a task's code draws from."""

import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from flare_common.model.torch_internals import TWISTER_WORDS, fill_generator

SECRET_BITS = 256


def fresh_secret() -> int:
    """From the system's randomness."""
    return 1 << SECRET_BITS | secrets.randbits(SECRET_BITS)


def seed_everything(*key: int) -> None:
    """Make whatever the task's code draws next follow from `key`.

    A number of over 64 bits is a secret. It fills each generator's whole state, since a seed of
    32 bits can be found by trying them all.
    """
    sequence = np.random.SeedSequence(key, pool_size=8 if (secret := max(key) >> 64) else 4)
    if secret:
        python, numpy, cpu, gpu = sequence.generate_state(4 * TWISTER_WORDS).reshape(4, -1)
        random.seed(python.tobytes())
        np.random.seed(numpy)
        fill_generator(cpu)
        seed = int(gpu.view(np.uint64)[0])
    else:
        seed = int(sequence.generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        # torch.manual_seed also records a traceback for each absent accelerator, at 0.2 ms a call.
        torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Seed for the code inside alone: the host program's generators go on as they were."""
    with rewound():
        seed_everything(*key)
        yield


@contextmanager
def rewound() -> Iterator[None]:
    """Whatever the code inside draws will be drawn again after it."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(gpus)
