import signal

import pytest
import torch
from hypothesis import settings

from rigs.rig import Rig

# A suite started in the background ignores Ctrl-C, and so would every process that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(1)
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig
