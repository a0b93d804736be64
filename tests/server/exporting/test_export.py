"""Exporting, from a run that may be live."""

import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_model
from torch import nn

from flare_common import Site
from flare_common.errors import FlareError
from flare_server.exporting.export import export
from rigs import tiny_task
from rigs.deployment import BIN

WITHOUT_TORCH = """
import sys, numpy, onnxruntime
inputs, labels = numpy.load(sys.argv[2]).values()
(logits,) = onnxruntime.InferenceSession(sys.argv[1]).run(["output"], {"input": inputs})
assert "torch" not in sys.modules
print((logits.argmax(1) == labels).mean())
"""


def test_the_command_finds_the_task_and_onnxruntime_scores_as_reported(rig):
    folder, graph = rig.serve(rounds=2).until().run.folder, rig.folder / "out" / "model.onnx"
    command = [BIN / "flare-server", "export", "--run", folder, "--format", "onnx", graph]
    assert "round 2 (accuracy" in subprocess.check_output(command, text=True)
    assert [*graph.parent.iterdir()] == [graph]
    np.savez(data := rig.folder / "test.npz", *tiny_task.test_data(Site()).tensors)
    accuracy = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, graph, data])
    assert float(accuracy) == pytest.approx(rig.records()[-1]["metrics"]["accuracy"])


class Ragged(nn.Module):
    """Takes a dict of sequences of any length, and has buffers, dropout and a frozen part."""

    def __init__(self, site):
        super().__init__()
        self.table = nn.Embedding(9, 8).requires_grad_(False)
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))

    def forward(self, tokens, labels=None):
        logits = self.head(self.table(tokens).sum(1))
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return {"logits": logits, "loss": loss}


def test_onnx_takes_named_inputs_of_any_batch_and_length(rig):
    tokens = torch.randint(9, (40, 5), generator=torch.Generator().manual_seed(0))
    data = [{"tokens": row, "labels": row[0] % 2} for row in tokens]
    rig.task = replace(rig.task, model=Ragged, train_data=lambda site: data, test_data=None)
    for node in rig.devices:
        rig.boot(node)
    folder = rig.serve(rounds=2).until().run.folder
    export(folder, rig.folder / "model.onnx", format="onnx", task=rig.task)
    session = onnxruntime.InferenceSession(rig.folder / "model.onnx")
    load_model(model := Ragged(None).eval(), folder / "model.safetensors")
    for shape in ((1, 2), (11, 30)):
        tokens = torch.randint(9, shape)
        (logits,) = session.run(None, {"tokens": tokens.numpy()})
        assert logits == pytest.approx(model(tokens)["logits"].detach().numpy(), abs=1e-4)
    with pytest.raises(FlareError, match=r"needs a few examples.*--data"):
        export(
            folder,
            rig.folder / "none.onnx",
            "2",
            "onnx",
            replace(rig.task, train_data=lambda site: []),
        )
    assert not (rig.folder / "none.onnx").exists()


def test_safetensors_needs_no_torch(rig):
    code = (
        "from flare_server.exporting.export import *; import sys; export(*map(Path, sys.argv[1:]))"
    )
    folder = rig.serve(rounds=1).until().run.folder
    command = [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"]
    subprocess.run([*command, folder, rig.folder / "out"], check=True)
    assert (rig.folder / "out").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_a_live_run_exports_while_it_thins_its_models(rig):
    folder, done, outcomes = (
        rig.serve(rounds=60, eval_every=1).until(2).run.folder,
        threading.Event(),
        [],
    )

    def exporting():
        while not done.is_set():
            try:
                export(folder, rig.folder / "out", "best")
                outcomes.append(load_model(model, rig.folder / "out") == (set(), []))
            except Exception as error:
                outcomes.append(error)

    model = tiny_task.model(Site())
    (thread := threading.Thread(target=exporting)).start()
    try:
        rig.until()
    finally:
        done.set()
        thread.join()
    assert {*outcomes} == {True}


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("out", {"format": "onxx"}, "Did you mean 'onnx'"),
        ("out", {"round": "7"}, "Choose from: best, latest, 0, 1"),
        (".", {}, "is a folder"),
        ("run/metrics.jsonl", {"format": "adapter"}, "is a file"),
        ("run/model.safetensors", {"round": "0"}, "belongs to the run"),
        ("out", {"format": "onnx", "task": "moved.py"}, "--task"),
        ("out", {"format": "onnx", "task": "mnist-fc"}, "do not fit"),
    ],
)
def test_a_slip_is_named(rig, output, options, message):
    folder = rig.serve(rounds=1).until().run.folder
    with pytest.raises(FlareError, match=message):
        export(folder, rig.folder / output, **options)
