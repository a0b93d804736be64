"""What BatchNorm's statistics cost on the wire, and what rounding them does to a model.

    python -m benchmarks.norm_statistics CIFAR_FOLDER

CIFAR_FOLDER holds train/CLASS/*.jpg and test/CLASS/*.jpg. The model is the image-folder example's
pretrained ResNet-18, with a head fitted by least squares. Two fleets of four devices measure it.
"""

import sys
from pathlib import Path

import torch
from torch.nn.functional import one_hot
from torch.optim.swa_utils import update_bn
from torch.utils.data import default_collate

from flare_common import Site
from flare_common.model.weights import Weights
from flare_common.protocol.buffers import payload_bytes, rounded, write_buffers
from flare_common.task import load_task
from flare_server.aggregation.buffers import pool

TASK = Path(__file__).parents[1] / "examples" / "image-folder" / "task.py"
DEVICES, BATCHES, BATCH, TESTS = 4, 8, 32, 1000


def sample(data, count):
    return default_collate([data[row] for row in torch.randperm(len(data))[:count].tolist()])


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    classes = sorted(path.name for path in (folder / "train").iterdir())
    task, options = load_task(str(TASK)), {"classes": classes, "freeze": False, "pixels": 32}
    model = task.model(site := Site(folder, options=options))
    head, model.fc = model.fc, torch.nn.Identity()
    layout = Weights(model).layout
    images, labels = sample(task.train_data(site), 2 * DEVICES * BATCHES * BATCH)
    tests, answers = sample(task.test_data(site), TESTS)

    def report(share):
        update_bn(share.split(BATCH), model)
        return {name: buffer.clone() for name, buffer in model.named_buffers()}

    def features(buffers, inputs):
        model.load_state_dict(buffers, strict=False)
        return torch.cat([model.eval()(part) for part in inputs.split(250)])

    reports = [report(share) for share in images.split(BATCHES * BATCH)]
    exact, others = pool(reports[:DEVICES], layout), pool(reports[DEVICES:], layout)
    sent = [rounded(buffers, layout) for buffers in reports[:DEVICES]]
    pooled = rounded(final := pool(sent, layout), layout)
    for name, buffers in (("exact", exact), ("a report", sent[0]), ("pooled", pooled)):
        print(f"{name}: {payload_bytes(write_buffers(buffers, layout)):,} B")

    known = features(exact, images)
    ridge = known.T @ known + known.square().mean() * 100 * torch.eye(head.in_features)
    fitted = torch.linalg.solve(ridge, known.T @ one_hot(labels).float())
    truth = features(exact, tests) @ fitted
    cases = {"exact": exact, "final model": final, "earlier model": pooled, "other devices": others}
    for name, buffers in cases.items():
        scores = features(buffers, tests) @ fitted
        accuracy = (scores.argmax(1) == answers).float().mean()
        moved = (scores - truth).norm() / truth.norm()
        print(f"{name}: accuracy {accuracy:.1%}, outputs moved by {moved:.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
