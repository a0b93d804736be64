"""No example may change another's gradient, whatever the task does with a batch."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from flare_client.privacy.example_gradients import ExampleGradients
from flare_common import Site, Task
from flare_tasks import mnist_cnn
from rigs import tiny_task

POINTS = tiny_task.points(6, 0)
TOKENS = [(torch.arange(2 + row % 3) + row, row % 3) for row in range(6)]


class Reader(nn.Module):
    """Time comes first, a weight is tied and used outside its layer, and gradients are sparse."""

    def __init__(self):
        super().__init__()
        self.words, self.memory = nn.Embedding(12, 4, sparse=True), nn.GRU(4, 4)

    def forward(self, tokens):
        return self.memory(self.words(tokens.T))[0][-1] @ self.words.weight[:3].T


class Counting(nn.Linear):
    def __init__(self, persistent, in_place):
        super().__init__(tiny_task.FEATURES, 3)
        self.register_buffer("seen", torch.zeros(()), persistent)
        self.in_place = in_place

    def forward(self, inputs):
        self.seen = (self.seen if self.in_place else self.seen.clone()).add_(inputs.mean())
        return super().forward(inputs + self.seen)


def padded(examples):
    tokens, labels = zip(*examples, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


def centred(examples):
    inputs, labels = map(torch.stack, zip(*examples, strict=True))
    return inputs - inputs.mean(), labels


def weighted(model, batch):
    return cross_entropy(model(batch[0] / batch[0].std()), batch[1], torch.tensor([1.0, 9, 3]))


def branching(model, batch):
    return cross_entropy(model(batch[0] if batch[0].sum() > 0 else -batch[0]), batch[1])


PLAIN = Task(tiny_task.model, lambda site: POINTS)
TASKS = {
    "plain": PLAIN,
    "a list": replace(PLAIN, train_data=lambda site: [*zip(*POINTS.tensors, strict=True)]),
    "a loss over the batch": replace(PLAIN, loss=weighted),
    "a collate over the batch": replace(PLAIN, collate=centred),
    "a branch on the data": replace(PLAIN, loss=branching),
    "a cache": replace(PLAIN, model=lambda site: Counting(False, True)),
    "a replaced cache": replace(PLAIN, model=lambda site: Counting(False, False)),
    "padding and recurrence": Task(lambda site: Reader(), lambda site: TOKENS, collate=padded),
}


def found_for(task, data=None):
    weights = task.weights_of(task.seeded_model(Site(), 0), Site())
    gradients = ExampleGradients(task, weights)
    found = [*gradients.of(data or task.train_data(Site()), range(6), 4)]
    rows = [torch.cat([p.flatten(1) for p in f.parts], 1) for f in found if f.parts]
    return torch.cat(rows or [torch.empty(0)]), sum(f.failed for f in found)


@pytest.mark.parametrize("name", TASKS)
def test_each_gradient_is_that_of_a_fresh_model_on_that_example_alone(name):
    task = TASKS[name]
    rows, failed = found_for(task)
    assert (len(rows), failed) == (6, 0)
    for row, found in enumerate(rows):
        model = task.seeded_model(Site(), 0)
        task.loss_of(model, task.collate([task.train_data(Site())[row]])).backward()
        alone = torch.cat([p.grad.to_dense().flatten() for p in model.parameters()])
        torch.testing.assert_close(found, alone)


def test_a_model_with_channels_last_is_still_worked_in_batches():
    images = TensorDataset(torch.rand(6, 1, 28, 28), POINTS.tensors[1])
    task = Task(lambda site: mnist_cnn.model(Site(options={"width": 0.1})), lambda site: images)
    gradients = ExampleGradients(task, task.weights_of(task.seeded_model(Site(), 0), Site()))
    assert [len(found.norms) for found in gradients.of(images, range(6), 6)] == [6]


def test_an_example_that_fails_or_is_not_finite_changes_no_other(caplog):
    data = [*zip(*POINTS.tensors, strict=True)]
    data[1], data[5] = (data[1][0] * torch.nan, data[1][1]), (data[5][0], torch.tensor(7))
    rows, failed = found_for(PLAIN, data)
    torch.testing.assert_close(rows, found_for(PLAIN)[0][[0, 2, 3, 4]])
    assert failed == 2 and "left out" in caplog.text


@pytest.mark.parametrize("in_place", [True, False])
def test_a_buffer_that_training_changes_is_named(in_place, caplog):
    assert found_for(replace(PLAIN, model=lambda site: Counting(True, in_place)))[1] == 6
    assert "changes the buffer 'seen'" in caplog.text
