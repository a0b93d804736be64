"""Fine-tune pretrained models with the examples' own task files, and score each export.

python benchmarks/fine_tuning.py language TEXT_FILE --run DIR [--algorithm fedavg]
python benchmarks/fine_tuning.py images CIFAR_FOLDER --run DIR [--algorithm fedavg]

CIFAR_FOLDER holds train/CLASS/*.jpg and test/CLASS/*.jpg. A run that was stopped resumes.
"""

import argparse
import json
import logging
import shutil
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, load_model
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights, resnet18

from flare_common import Site
from flare_common.console.config import combine, read_assignments
from flare_common.settings import Settings
from flare_common.task import load_task
from flare_lab.simulation import simulate
from flare_server.progress import Progress

EXAMPLES = Path(__file__).parents[1] / "examples"
LANGUAGE = {"rounds": 10, "eval_every": 10, "steps": 2, "task": {"length": 32, "held_out": 0.008}}
IMAGES = {"rounds": 30, "eval_every": 15, "task": {"pixels": 32}}
TRAIN_PER_CLASS, TEST_PER_CLASS = 300, 100


def run(example, data, arguments, *layers):
    task = load_task(str(EXAMPLES / example / "task.py"))
    chosen = {"algorithm": arguments.algorithm} | read_assignments(arguments.set)
    settings = combine(Settings, task.settings, *layers, chosen)
    simulate(
        task, arguments.run, settings, arguments.devices, data, on_round=Progress(settings.rounds)
    )
    lines = (arguments.run / "metrics.jsonl").read_text().splitlines()
    return task, Site(data, options=settings.task), [json.loads(line) for line in lines]


def language(arguments):
    task, site, records = run("language-model", arguments.data, arguments, LANGUAGE)
    model, rows = task.model(site).eval(), task.test_data(site)

    @torch.no_grad()
    def held_out_loss():
        return sum(task.loss(model, b).item() * len(b) for b in rows.split(8)) / len(rows)

    before = held_out_loss()
    load_model(model, arguments.run / "model.safetensors")
    after = held_out_loss()
    return records, {
        "held-out tokens": rows.numel(),
        "pretrained loss": before,
        "exported model's loss": after,
        "gain": before - after,
    }


@torch.no_grad()
def score_with_plain_pytorch(weights, folder, pixels):
    prepare = ResNet18_Weights.DEFAULT.transforms(crop_size=pixels, resize_size=pixels)
    images = ImageFolder(folder, prepare)
    model = resnet18(num_classes=len(images.classes)).eval()
    model.load_state_dict(load_file(weights))
    batches = torch.utils.data.DataLoader(images, batch_size=100)
    return sum((model(x).argmax(1) == y).sum().item() for x, y in batches) / len(images)


def images(arguments):
    subset = arguments.run / "subset"
    classes = sorted(folder.name for folder in (arguments.data / "train").iterdir())
    for part, count in (("train", TRAIN_PER_CLASS), ("test", TEST_PER_CLASS)):
        for name in classes:
            (subset / part / name).mkdir(parents=True, exist_ok=True)
            for path in sorted((arguments.data / part / name).iterdir())[:count]:
                shutil.copy(path, subset / part / name)
    _, site, records = run(
        "image-folder", subset, arguments, IMAGES, {"task": {"classes": classes}}
    )
    export = arguments.run / "model.safetensors"
    return records, {
        "accuracy by plain PyTorch": score_with_plain_pytorch(
            export, subset / "test", site.options["pixels"]
        ),
        "bytes of one model's BatchNorm buffers": sum(b.nbytes for b in resnet18().buffers()),
        "bytes up in each evaluated round": [r["up_bytes"] for r in records if "metrics" in r],
        "most bytes up in any other": max(r["up_bytes"] for r in records if "metrics" not in r),
    }


def main():
    cases = {"language": language, "images": images}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=cases)
    parser.add_argument("data", type=Path)
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--algorithm", default="flare")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("flare_server").setLevel(logging.INFO)
    torch.set_num_threads(1)
    records, figures = cases[arguments.case](arguments)
    figures |= {
        "reported": {r["round"]: r["metrics"] for r in records if "metrics" in r},
        "payload bytes up": sum(r["up_bytes"] for r in records),
        "payload bytes down": sum(r["down_bytes"] for r in records),
        "processor seconds": round(time.process_time()),
    }
    for name, value in figures.items():
        print(f"{name}: {value}")


if __name__ == "__main__":
    main()
