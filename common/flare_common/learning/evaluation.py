"""Scoring a model over a whole data set, in a form that adds up across devices."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from flare_common.errors import UnfitError
from flare_common.learning.batches import chunks_of, make_batch
from flare_common.learning.figures import BATCH_MEAN, Totals, add
from flare_common.learning.losses import default_loss
from flare_common.model.weights import Weights
from flare_common.site import Site
from flare_common.task import Task

if TYPE_CHECKING:
    from flare_common.learning.scorers import Scorers

PROBES = 3
IGNORED = -100
"""The label of a token that Hugging Face's losses leave out."""


def scorers_of(task: Task, site: Site, *, on_device: bool = False) -> "Scorers | None":
    if task.scorers is None:
        return None
    from flare_common.learning.scorers import Scorers  # Only such a task needs torchmetrics.

    return Scorers(task.scorers(site), on_device=on_device)


def evaluate(
    task: Task, weights: Weights, data: Any, batch_size: int, scorers: "Scorers | None" = None
) -> Totals:
    """Sum the task's metrics, and feed `scorers`. A scorer takes the place of its namesake."""
    totals: Totals = {}
    exact = weights.processor.type == "cpu" and all(p.itemsize >= 4 for p in weights.parameters)
    with weights.scoring(task.scores_a_copy) as model, torch.no_grad():
        judge, probe = _Judge(task, model), _Probe(1e-3 if exact else 0.05)
        for source, rows in chunks_of(data, batch_size):
            batch_of = partial(make_batch, task, source, processor=weights.processor)
            scores = judge.score(batch_of(rows), scorers)
            totals = add([totals, {k: _pair(k, v, len(rows)) for k, v in scores.items()}])
            if task.metrics:
                probe.examine(scores, rows, judge, batch_of)
    if scorers:
        scorers.flush()
    taken = scorers.titles if scorers else ()
    return {
        name + BATCH_MEAN * (name in probe.unlike): pair
        for name, pair in totals.items()
        if name not in taken
    }


class _Judge:
    """Gives one batch's figures, and its predictions from the same forward pass if it can."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        self._task, self._model = task, model
        self._shift: int | None = None
        """By how many tokens a label follows its logits, or -1 if the loss does not tell."""

    def score(self, batch: Any, scorers: "Scorers | None" = None) -> Mapping[str, Any]:
        task, model, fed = self._task, self._model, bool(scorers and scorers.named)
        calls: list[tuple[Any, Any]] = []
        with ExitStack() as stack:
            # Watch the task's own forward pass: only it knows how this model is called.
            watched = not task.metrics or (fed and not task.predict)
            if watched and not isinstance(model, torch.jit.ScriptModule):
                stack.enter_context(model.register_forward_hook(lambda _, *c: calls.append(c)))
            scores = (task.metrics or self._loss)(model, batch)
        if not isinstance(scores, Mapping):
            raise UnfitError("metrics(model, batch) must return a dict of names and numbers.")
        if not task.metrics and len(calls) == 1:
            scores = {**scores, **self._of_classes(calls[0][1], batch, scores["loss"])}
        if scorers and fed:
            predicted = task.predict(model, batch) if task.predict else self._predict(batch, calls)
            if not isinstance(predicted, tuple | list) or not predicted:
                raise UnfitError("predict(model, batch) must return a tuple: (outputs, targets).")
            scorers.feed(predicted)
        return scores

    def _loss(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        return {"loss": self._task.loss_of(model, batch)}

    def _of_classes(self, output: Any, batch: Any, loss: Tensor) -> dict[str, Any]:
        """Accuracy, if the output is the labels' class scores."""
        logits, labels = self._aligned(output, batch)
        if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)):
            return {}
        of_tokens = isinstance(batch, Mapping) and logits.ndim == 3
        if of_tokens and self._shift not in (0, 1):
            # With no label in the batch, the loss is 0 / 0.
            return {} if (labels != IGNORED).any() else {"loss": (0, 0)}
        classes = -1 if of_tokens else 1
        if not (
            not labels.is_floating_point()
            and (
                logits.ndim == 2
                or (logits.ndim > 2 and self._task.loss is default_loss)
                or of_tokens
            )
            and logits.shape[classes] > 1
            and logits.select(classes, 0).shape == labels.shape
        ):
            return {}
        scored = labels >= 0
        count = int(scored.sum())
        scores: dict[str, Any] = {"accuracy": ((logits.argmax(classes) == labels).sum(), count)}
        return (
            scores | {"loss": (float(loss) * count if count else 0, count)} if of_tokens else scores
        )

    def _predict(self, batch: Any, calls: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        if isinstance(batch, Mapping) and "labels" in batch:
            return self._aligned(calls[0][1] if len(calls) == 1 else self._model(**batch), batch)
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise UnfitError(
                "Batches are neither (inputs, labels) nor dicts with 'labels', so the scorers need "
                "predict(model, batch)."
            )
        same = (output for args, output in calls if len(args) == 1 and args[0] is batch[0])
        output = next(same, None)
        return self._aligned(self._model(batch[0]) if output is None else output, batch)

    def _aligned(self, output: Any, batch: Any) -> tuple[Any, Any]:
        """Logits and their labels. A causal language model's own loss shifts those by one."""
        logits = _part(output, "logits", output)
        if not isinstance(batch, Mapping):
            return logits, batch[1] if isinstance(batch, list | tuple) and len(batch) == 2 else None
        labels, loss = batch.get("labels"), _part(output, "loss", None)
        tensors = all(isinstance(item, Tensor) for item in (logits, labels, loss))
        if self._shift is None and tensors and labels is not None and loss.isfinite().all():
            self._shift = _shift_in(logits, labels, loss)
        return (logits[:, :-1], batch["labels"][:, 1:]) if self._shift == 1 else (logits, labels)


class _Probe:
    """Finds the figures, such as AUC, for which a batch is not the mean of its halves."""

    def __init__(self, tolerance: float) -> None:
        self.unlike: set[str] = set()
        self._tolerance = tolerance
        self._tried: dict[str, set[float]] = {}

    def examine(
        self, scores: Mapping[str, Any], rows: range, judge: _Judge, batch_of: Callable[..., Any]
    ) -> None:
        # The loss is whatever training minimises, and that is a mean of batches too.
        means = {k: float(v) for k, v in scores.items() if k != "loss" and not _is_pair(v)}
        for name in means.keys() - self._tried.keys():
            self._tried[name] = set()
        # A zero tells nothing, and nor does a value that has been tried.
        telling = {
            name: value
            for name, value in means.items()
            if value and math.isfinite(value) and name not in self.unlike
            if value not in self._tried[name] and len(self._tried[name]) < PROBES
        }
        if len(rows) < 2 or not telling:
            return
        for name, value in telling.items():
            self._tried[name].add(value)
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        try:
            parts = [(judge.score(batch_of(half)), len(half) / len(rows)) for half in halves]
            mean = {k: sum(float(part[k]) * share for part, share in parts) for k in telling}
        except UnfitError:
            raise
        except Exception:  # The task's own code may need both classes, say.
            mean = dict.fromkeys(telling, math.nan)
        if unlike := [name for name in telling if not self._near(telling[name], mean[name])]:
            again = judge.score(batch_of(rows))  # A figure that is random differs from itself too.
            self.unlike |= {k for k in unlike if math.isclose(telling[k], float(again[k]))}

    def _near(self, a: float, b: float) -> bool:
        return math.isclose(a, b, rel_tol=self._tolerance, abs_tol=1e-6)


def _part(output: Any, name: str, default: Any) -> Any:
    return (
        output.get(name, default) if isinstance(output, Mapping) else getattr(output, name, default)
    )


def _shift_in(logits: Tensor, labels: Tensor, loss: Tensor) -> int:
    if logits.ndim != 3 or logits.shape[:2] != labels.shape or labels.is_floating_point():
        return -1
    if not ((labels == IGNORED) | ((labels >= 0) & (labels < logits.shape[2]))).all():
        return -1
    gaps = []
    for scores, targets in ((logits, labels), (logits[:, :-1], labels[:, 1:])):
        own = nn.functional.cross_entropy(scores.flatten(0, 1).float(), targets.flatten().long())
        gaps.append(float((own - loss.mean()).abs().nan_to_num(math.inf)))
    rounding = max(1e-4, torch.finfo(loss.dtype).eps) * float(loss.mean())
    return gaps.index(min(gaps)) if min(gaps) <= rounding else -1


def _is_pair(score: Any) -> bool:
    return isinstance(score, tuple | list)


def _pair(name: str, score: Any, examples: int) -> tuple[float, float]:
    try:
        total, count = score if _is_pair(score) else (float(score) * examples, examples)
        return float(total), float(count)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UnfitError(
            f"metrics() gives '{name}' as neither a number nor a pair (sum, count). For a "
            "confusion matrix or a figure by class, use a torchmetrics metric in scorers(site)."
        ) from error
