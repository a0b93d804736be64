"""The peers' side of `mnist-cnn`: flare-fl's first model, data and batches, in plain PyTorch."""

import json
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from flare_client.training.data import draw_batches
from flare_common import Site
from flare_common.learning.randomness import seed_everything
from flare_tasks import mnist_cnn

SEED = 0
BATCH_SIZE = 32
LEARNING_RATE = 0.1


def first_model():
    seed_everything(SEED)
    return mnist_cnn.model(Site())


class Learner:
    """A tuned one steps as flare-fl does, and so is spared the imports of `torch.optim.SGD`."""

    def __init__(self, data, index, count, tuned=False):
        self._index = index
        self._model = first_model()
        parameters = self._model.parameters()
        self._step = (
            self._bare_step if tuned else torch.optim.SGD(parameters, lr=LEARNING_RATE).step
        )
        self.examples = mnist_cnn.train_data(Site(Path(data), index=index, count=count))

    def train(self, weights, round, steps):
        self._model.load_state_dict(weights)
        key = SEED, self._index, round
        for rows in draw_batches(len(self.examples), BATCH_SIZE, steps, key):
            images, labels = self.examples[rows]
            self._model.zero_grad()
            cross_entropy(self._model(images), labels).backward()
            self._step()
        return self._model.state_dict()

    @torch.no_grad()
    def _bare_step(self):
        for parameter in self._model.parameters():
            parameter.add_(parameter.grad, alpha=-LEARNING_RATE)


class Scorer:
    """Appends each round to `path`, in the form of flare-fl's metrics.jsonl."""

    def __init__(self, data, path, every):
        self._path, self._every = Path(path), every
        self._model = first_model().eval()
        self._images, self._labels = mnist_cnn.test_data(Site(Path(data))).tensors

    @torch.no_grad()
    def close_round(self, round, weights):
        record = {"round": round}
        if round % self._every == 0:
            self._model.load_state_dict(weights)
            right = self._model(self._images).argmax(1) == self._labels
            record["metrics"] = {"accuracy": int(right.sum()) / len(right)}
        with self._path.open("a") as lines:
            print(json.dumps(record), file=lines)
