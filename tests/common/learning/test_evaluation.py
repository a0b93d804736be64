"""Figures are the whole set's, or say that they are not."""

import math
from types import SimpleNamespace

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from flare_common import Task
from flare_common.errors import UnfitError
from flare_common.learning.evaluation import evaluate
from flare_common.learning.figures import add, means
from flare_common.model.weights import Weights


def figures(model, data, batch_size=16, **parts):
    task = Task(lambda site: model, lambda site: data, **parts)
    return means(evaluate(task, Weights(model), data, batch_size))


def patients(rate, seed=0):
    torch.manual_seed(seed)
    labels = (torch.rand(200) < rate).long()
    return nn.Linear(4, 2), TensorDataset(torch.randn(200, 4) + labels[:, None], labels)


def with_scores(figure):
    return lambda model, batch: {"figure": figure(model(batch[0]), batch[1])}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("rate", "figure"),
    [
        (0.5, lambda out, y: roc_auc_score(y, out[:, 1])),
        (0.05, lambda out, y: f1_score(y, out[:, 1] > out[:, 1].median(), zero_division=0)),
        (0.5, lambda out, y: F.mse_loss(out[:, 0], y.float()).sqrt()),
        (0.5, lambda out, y: out.max()),
    ],
    ids=["auc", "f1 of a rare class", "rmse", "maximum"],
)
@pytest.mark.filterwarnings("ignore:Only one class")
def test_a_figure_that_depends_on_the_batches_is_named_so(rate, figure, seed):
    assert [*figures(*patients(rate, seed), metrics=with_scores(figure))] == ["figure_batch_mean"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "figure",
    [
        lambda out, y: (out.argmax(1) == y).float().mean(),
        lambda out, y: F.cross_entropy(out, y),
        lambda out, y: (out + torch.randn_like(out)).square().mean(),
        lambda out, y: (y * out.argmax(1)).sum() / len(y),
        lambda out, y: ((y * out.argmax(1)).sum(), y.sum()),
    ],
)
def test_a_mean_over_examples_keeps_its_name(figure, dtype):
    model, data = patients(0.3)
    data.tensors = data.tensors[0].to(dtype), data.tensors[1]
    assert [*figures(model.to(dtype), data, metrics=with_scores(figure))] == ["figure"]


def test_one_device_that_can_tell_names_the_fleets_figure():
    parts = [{"auc": (1.0, 1)}, {"auc_batch_mean": (1.0, 3)}]
    assert means(add(parts)) == {"auc_batch_mean": 0.5}


def test_an_undefined_batch_is_not_left_out():
    recall = with_scores(lambda out, y: (out.argmax(1) * y).sum() / y.sum())
    assert all(map(math.isnan, figures(*patients(0.03), metrics=recall).values()))


def test_a_matrix_from_metrics_is_refused_with_the_remedy():
    with pytest.raises(UnfitError, match=r"'figure'.*scorers\(site\)"):
        figures(*patients(0.5), metrics=with_scores(lambda out, y: torch.eye(2)))


class Transformer(nn.Module):
    """Called as Hugging Face's models are. `shift` is None for a whole sequence's class."""

    def __init__(self, shift):
        super().__init__()
        self.table, self.shift = nn.Embedding(5, 5), shift

    def scored(self, input_ids, labels):
        logits = self.table(input_ids)
        if self.shift is None:
            return logits.mean(1), logits.mean(1), labels
        kept = logits[:, : logits.shape[1] - self.shift]
        return logits, kept.flatten(0, 1), labels[:, self.shift :].flatten()

    def forward(self, input_ids, labels):
        logits, rows, targets = self.scored(input_ids, labels)
        return SimpleNamespace(logits=logits, loss=F.cross_entropy(rows, targets))


@pytest.mark.parametrize("shift", [None, 0, 1], ids=["sequence", "token", "causal"])
def test_dict_batches_give_the_whole_sets_loss_and_accuracy(shift):
    torch.manual_seed(0)
    model, tokens = Transformer(shift), torch.randint(5, (50, 5))
    labels = tokens[:, 0] if shift is None else tokens.where(torch.rand(50, 5) < 0.6, -100)
    if shift is not None:
        labels[:8] = labels[16:24] = -100
    data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    _, rows, targets = model.scored(tokens, labels)
    accuracy = (rows.argmax(1) == targets)[targets >= 0].double().mean().item()
    expected = {"loss": F.cross_entropy(rows, targets).item(), "accuracy": accuracy}
    assert figures(model, data, 8) == pytest.approx(expected)
