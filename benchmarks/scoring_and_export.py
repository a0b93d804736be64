"""What scorers, kept models and each export format cost, with a small and a large model.

    .venv/bin/python -m benchmarks.scoring_and_export

The adapter needs the extra `peft`. There is one thread, and the data is random.
"""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import TensorDataset
from torchmetrics import classification

import flare_lab
from benchmarks import sized_task
from benchmarks.operations import TEST_EXAMPLES, timed
from flare_common import Task
from flare_common.console.units import format_size
from flare_common.learning.evaluation import evaluate, scorers_of
from flare_common.settings import Settings
from flare_server.exporting import adapter, onnx_graph  # noqa: F401  Not to time their imports.
from flare_server.exporting.export import export
from flare_server.storage.opening import open_run

DEVICES = 1000


def scorers(site):
    return {
        "auc": classification.MulticlassAUROC(10, thresholds=500),
        "f1": classification.MulticlassF1Score(10),
        "confusion": classification.MulticlassConfusionMatrix(10),
    }


def accuracy(model, batch):
    return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean()}


def scoring(run, data):
    weights, task = run.model.weights, replace(run.task, scorers=scorers)
    evaluate(task, weights, TensorDataset(*data[:320]), 32)  # Pays for what torch sets up.
    with timed(f"evaluating {len(data):,} examples"):
        evaluate(run.task, weights, data, 32)
    with timed("with metrics()"):
        evaluate(replace(run.task, metrics=accuracy), weights, data, 32)
    with timed("with three scorers") as remarks:
        evaluate(task, weights, data, 32, fed := scorers_of(task, run.site))
        remarks.append(format_size(len(packed := fed.pack())))
    with timed(f"checking and pooling {DEVICES:,} devices"):
        for _ in range(DEVICES):
            fed.unpack(packed)
        (pool := scorers_of(task, run.site)).pool(fed.unpack(packed) for _ in range(DEVICES))
        pool.figures()


def keeping(run, format):
    with timed("keeping a model") as remarks:
        run.keep_model()
        remarks.append(format_size(run.kept.path(0).stat().st_size))
    with timed("publishing it"):
        run.publish()
    for name in ("safetensors", format):
        with timed(f"exporting {name}"):
            export(run.folder, run.folder.with_suffix(f".{name}"), format=name, task=run.task)


def with_lora(site):
    model = sized_task.model(site)
    linear = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    return get_peft_model(model, LoraConfig(target_modules=linear))


def measure(folder, model):
    count = TEST_EXAMPLES[model]
    data = TensorDataset(torch.rand(count, 1, 28, 28), torch.randint(10, (count,)))
    task, settings = Task(sized_task.model, sized_task.train_data), Settings(task={"model": model})
    with open_run(folder / "whole", task, settings) as run:
        scoring(run, data)
        keeping(run, "onnx")
    print("  with LoRA")
    with open_run(folder / "lora", replace(task, model=with_lora), settings) as run:
        keeping(run, "adapter")
    with timed("flare_lab.simulate, 1 round of 1 device"):
        flare_lab.simulate(task, 1, 1, run=folder / "api", options=settings.task, progress=False)


def main():
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for model in TEST_EXAMPLES:
        print(f"{model:<44}processor     clock")
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), model)


if __name__ == "__main__":
    main()
