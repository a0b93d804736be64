"""The examples with scorers, adapters and personal tensors, checked without flare-fl."""

import random
from dataclasses import replace

import onnxruntime
import peft
import pytest
import torch
import transformers
from nbclient import NotebookClient
from nbformat import v4
from safetensors.torch import load_model
from sklearn import metrics as sk
from torch.utils.data import default_collate

import flare_lab
from flare_common import Site, Task
from flare_common.errors import FlareError
from flare_common.task import load_task
from rigs.deployment import Deployment, same_weights
from tests.examples.shell import ROOT, shell

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PHRASES = {
    "complaint": ["is broken again", "never arrived", "was a waste of money", "stopped working"],
    "praise": ["is wonderful", "works perfectly", "was a great buy", "made my day"],
    "question": ["comes in which sizes?", "costs how much?", "ships when?", "is made where?"],
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)


def example(name):
    return ROOT / "examples" / name / "task.py"


@torch.no_grad()
def test_lora_text(tmp_path):
    (texts := tmp_path / "texts").mkdir()
    draw, things = random.Random(0), ["kettle", "lamp", "chair", "radio", "clock"]
    for name, phrases in PHRASES.items():
        lines = (f"{draw.choice(things)} {n} {draw.choice(phrases)}\r\n" for n in range(150))
        (texts / f"{name}.txt").write_text("".join(lines))
    scale = {"batch_size": 8, "steps": 1, "options": {"classes": [*PHRASES]}}
    result = flare_lab.simulate(example("lora-text"), 2, 40, texts, "run", **scale)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=3)
    held = sum(path.stat().st_size for path in result.folder.rglob("*") if path.is_file())
    assert 1 < held / sum(parameter.nbytes for parameter in base.parameters()) < 1.1

    shell("flare-server export --run run --format adapter adapter", tmp_path)
    shell("flare-server export --run run --format onnx model.onnx", tmp_path)
    site = Site(texts, options={"classes": [*PHRASES], "length": 64})
    batch = result.task.collate(result.task.validation_data(site))
    labels, last = batch.pop("labels"), result.history[-1]
    inputs = {name: tensor.numpy() for name, tensor in batch.items()}
    assert last["metrics"]["f1"] > 0.9
    for logits in (
        peft.PeftModel.from_pretrained(base, "adapter")(**batch).logits,
        torch.tensor(onnxruntime.InferenceSession("model.onnx").run(["logits"], inputs)[0]),
    ):
        loss = torch.nn.functional.cross_entropy(logits, labels).item()
        assert loss == pytest.approx(last["metrics"]["loss"], rel=1e-3)
        assert sk.confusion_matrix(labels, logits.argmax(1)).tolist() == last["tables"]["confusion"]


@pytest.mark.parametrize("outside", [False, True])
def test_a_causal_models_adapter_holds_all_that_was_trained_or_is_refused(outside, caplog):
    def model(site):
        config = transformers.GPT2Config(vocab_size=9, n_embd=16, n_layer=1, n_head=2)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        adapted = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
        adapted.base_model.model.transformer.ln_f.requires_grad_(outside)
        return adapted

    rows = (torch.arange(6) + torch.arange(9)[:, None]) % 9
    data = [{"input_ids": row, "labels": row} for row in rows]
    task = Task(model, lambda site: data, lambda site: data)
    result = flare_lab.simulate(task, 1, 3, algorithm="fedavg")
    guesses = result.model(input_ids=rows).logits.argmax(2)
    accuracy = (guesses[:, :-1] == rows[:, 1:]).double().mean()
    assert result.history[-1]["metrics"]["accuracy"] == pytest.approx(accuracy)
    if outside:
        with pytest.raises(FlareError, match=r"ln_f.*which an adapter does not hold"):
            result.export("adapter", "adapter")
    else:
        result.export("adapter", "adapter")
        assert "at random" in caplog.text


def test_a_model_with_no_adapter_is_refused():
    result = flare_lab.simulate(example("rare-class"), 1, 1)
    with pytest.raises(FlareError, match="has no peft adapter"):
        result.export("adapter", "adapter")


def test_rare_class():
    result = flare_lab.simulate(example("rare-class"), 4, 500)
    assert result.round < len(result.history) < 500
    sites = [result.task.validation_data(Site(index=index, count=4)) for index in range(4)]
    readings, failed = default_collate([row for site in sites for row in site])
    result.export("pumps.onnx", "onnx")
    (logits,) = onnxruntime.InferenceSession("pumps.onnx").run(None, {"input": readings.numpy()})
    line = result.history[result.round - 1]
    assert 0.02 < failed.mean() < 0.06
    assert line["metrics"]["auc"] == pytest.approx(sk.roc_auc_score(failed, logits), abs=1e-3)
    assert line["metrics"]["auc"] > 0.85
    assert line["tables"]["confusion"] == sk.confusion_matrix(failed, logits > 0).tolist()
    load_model(result.task.model(Site()), result.folder / "model.safetensors")


def test_personal_heads():
    task = load_task(str(example("personal-heads")))
    personal, shared = (flare_lab.simulate(t, 4, 200) for t in (task, replace(task, personal=[])))
    assert personal.history[-1]["metrics"]["accuracy"] > 0.88
    assert shared.history[-1]["metrics"]["accuracy"] < 0.6


def test_a_real_notebook_shows_a_bar_and_then_the_curves():
    code = f"import flare_lab\nflare_lab.simulate({str(example('rare-class'))!r}, 2, 20)"
    notebook = v4.new_notebook(cells=[v4.new_code_cell(code)])
    NotebookClient(notebook, timeout=200).execute()
    bar, picture = (output["data"] for output in notebook.cells[0].outputs if "data" in output)
    assert bar["text/html"].startswith('<progress value="20" max="20">')
    assert "image/png" in picture


def test_deployed_it_pools_and_stops_early_as_the_simulation_does(tmp_path):
    simulated = flare_lab.simulate(example("rare-class"), 2, 500, progress=False)
    with Deployment(tmp_path, example("rare-class")) as fleet:
        ends = [
            fleet.server("--rounds", 500, "--min-devices", 2),
            *(fleet.device(i, 2) for i in (0, 1)),
        ]
        assert [process.wait(200) for process in ends] == [0, 0, 0]
    for key in ("round", "metrics", "tables", "coverage"):
        assert fleet.records()[-1][key] == simulated.history[-1][key]
    assert same_weights(fleet.run / "model.safetensors", simulated.folder / "model.safetensors")
