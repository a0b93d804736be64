import subprocess
import sys

import torch
from torch import nn

from flare_common import Site
from flare_common.task import sgd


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
