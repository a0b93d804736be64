import pytest
import torch
from hypothesis import settings

from rigs.rig import Rig

torch.set_num_threads(1)
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig
