"""The peers' side of a job: flare-fl's model, data and batches, in plain PyTorch."""

import json
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_

from benchmarks.peers.jobs import JOBS
from flare_client.training.data import draw_batches
from flare_common.learning.randomness import seed_everything

SEED = 0
BATCH_SIZE = 32
LEARNING_RATE = 0.1


def first_model(job):
    seed_everything(SEED)
    return JOBS[job].task.model(JOBS[job].site())


class Learner:
    """A tuned one steps as flare-fl does, and so is spared the imports of `torch.optim.SGD`."""

    def __init__(self, job, data, index, count, tuned=False):
        self._index, self._clip = index, JOBS[job].clip
        self._model = first_model(job)
        parameters = self._model.parameters()
        self._step = (
            self._bare_step if tuned else torch.optim.SGD(parameters, lr=LEARNING_RATE).step
        )
        self.examples = JOBS[job].task.train_data(JOBS[job].site(data, index=index, count=count))

    def train(self, weights, round, steps):
        self._model.load_state_dict(weights)
        key = SEED, self._index, round
        for rows in draw_batches(len(self.examples), BATCH_SIZE, steps, key):
            images, labels = self.examples[rows]
            self._model.zero_grad()
            cross_entropy(self._model(images), labels).backward()
            if self._clip:
                clip_grad_norm_(self._model.parameters(), self._clip)
            self._step()
        return self._model.state_dict()

    @torch.no_grad()
    def _bare_step(self):
        for parameter in self._model.parameters():
            parameter.add_(parameter.grad, alpha=-LEARNING_RATE)


class Scorer:
    """Appends each round to `path`, in the form of flare-fl's metrics.jsonl."""

    def __init__(self, job, data, path="", every=1):
        self._path, self._every = Path(path), every
        self._model = first_model(job).eval()
        self._images, self._labels = JOBS[job].task.test_data(JOBS[job].site(data)).tensors

    @torch.no_grad()
    def accuracy(self, weights):
        self._model.load_state_dict(weights)
        right = self._model(self._images).argmax(1) == self._labels
        return int(right.sum()) / len(right)

    def close_round(self, round, weights):
        record = {"round": round}
        if round % self._every == 0:
            record["metrics"] = {"accuracy": self.accuracy(weights)}
        with self._path.open("a") as lines:
            print(json.dumps(record), file=lines)
