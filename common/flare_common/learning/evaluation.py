"""Scoring a model, as sums and counts that add up across batches and devices."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from flare_common.learning.batches import chunks_of, make_batch
from flare_common.learning.losses import default_loss
from flare_common.model.weights import Weights
from flare_common.task import Task

Totals = dict[str, tuple[float, float]]


def evaluate(task: Task, weights: Weights, data: Any, batch_size: int) -> Totals:
    totals: Totals = {}
    with weights.scoring(task.scores_a_copy) as model, torch.no_grad():
        for source, indices in chunks_of(data, batch_size):
            scores = _score(task, model, make_batch(task, source, indices, weights.processor))
            totals = add([totals, {k: _pair(v, len(indices)) for k, v in scores.items()}])
    return totals


def add(parts: Iterable[Totals]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for name, (total, count) in part.items():
            before, counted = totals.get(name, (0.0, 0.0))
            totals[name] = (before + total, counted + count)
    return totals


def means(totals: Totals) -> dict[str, float]:
    return {name: total / count for name, (total, count) in totals.items() if count > 0}


def _pair(score: Any, examples: int) -> tuple[float, float]:
    if isinstance(score, tuple | list):
        total, count = score
        return float(total), float(count)
    return float(score) * examples, examples


def _score(task: Task, model: nn.Module, batch: Any) -> Mapping[str, Any]:
    if task.metrics is not None:
        return task.metrics(model, batch)
    # Watch the loss's own forward pass: only it knows how this model is called.
    outputs: list[Any] = []
    with model.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
        scores: dict[str, Any] = {"loss": task.loss_of(model, batch)}
    if len(outputs) == 1 and isinstance(batch, list | tuple) and len(batch) == 2:
        logits, labels = getattr(outputs[0], "logits", outputs[0]), batch[1]
        if _are_class_scores(logits, labels, task.loss is default_loss):
            scored = labels >= 0
            scores["accuracy"] = ((logits.argmax(1) == labels)[scored].sum(), scored.sum())
    return scores


def _are_class_scores(logits: Any, labels: Any, any_shape: bool) -> bool:
    return (
        isinstance(logits, torch.Tensor)
        and isinstance(labels, torch.Tensor)
        and not labels.is_floating_point()
        and (logits.ndim == 2 or any_shape)
        and logits.shape[1] > 1
        and logits.shape[:1] + logits.shape[2:] == labels.shape
    )
