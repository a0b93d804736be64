import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from flare_common import Site
from flare_common.model import torch_internals
from flare_common.model.weights import Weights
from flare_common.protocol.brief import layout_in, write_brief
from flare_common.settings import Settings
from flare_common.task import Task, sgd


def test_the_default_optimiser_gives_the_bits_of_torchs_sgd():
    def trained(optimizer_of):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 50, sparse=True), nn.Linear(50, 3))
        model.unused = nn.Parameter(torch.ones(2))
        optimizer = optimizer_of(model)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.tensor([1, 4, 4])).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    ours = trained(lambda model: sgd(model, Site()))
    torchs = trained(lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
    torch.testing.assert_close(ours, torchs, rtol=0, atol=0)


def test_rounds_with_it_never_import_torchs_compiler(tmp_path, pytestconfig):
    script = (
        "import pathlib, sys; from rigs.rig import Rig\n"
        "with Rig(pathlib.Path(sys.argv[1]), 1) as rig: rig.serve(rounds=2).until()\n"
        "assert rig.run.complete and 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=pytestconfig.rootpath)


def test_every_norm_with_running_statistics_has_the_private_base():
    assert isinstance(nn.BatchNorm2d(1), torch_internals.Norm)
    assert isinstance(nn.InstanceNorm1d(1), torch_internals.Norm)
    assert not isinstance(nn.LayerNorm(1), torch_internals.Norm)


def test_a_brief_that_names_a_compile_wrapper_fits_the_unwrapped_model():
    wrapped = torch.compile(nn.Linear(2, 2), backend="eager")
    stored = write_brief(b"", Task(None, None), Settings(), Weights(wrapped).layout, np.zeros(0))
    assert stored.tensors[0].name == f"{torch_internals.COMPILED}weight"
    stored.ClearField("layers")
    plain = Weights(torch_internals.without_compile_wrappers(wrapped))
    assert plain.layout.difference(layout_in(stored), "the run's") is None


def test_persistence_and_extra_state_are_as_the_state_dict_has_them():
    class Noted(nn.Module):
        def get_extra_state(self):
            return 1

    module = Noted()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("left", torch.ones(1), persistent=False)
    assert [*module.state_dict()] == ["kept", torch_internals.EXTRA_STATE]
    assert [torch_internals.is_persistent(module, name) for name in ("kept", "left")] == [1, 0]


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "RMSprop", "Adagrad"])
def test_adaptive_optimisers_name_their_state_as_we_expect(kind):
    p = nn.Parameter(torch.ones(3))
    p.grad, optimizer = torch.ones(3), getattr(torch.optim, kind)([p])
    optimizer.step()
    state = optimizer.state[p]
    assert len(torch_internals.SECOND_MOMENTS & state.keys()) == 1
    if kind.startswith("Adam"):
        made = torch_internals.adam_state(p, optimizer.param_groups[0], state["step"], p.data)
        assert made.keys() == state.keys()
