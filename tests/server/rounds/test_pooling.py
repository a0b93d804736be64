"""The fleet's figures, against scikit-learn's on the union of the devices' data."""

import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_model
from sklearn import metrics as sk
from torch.utils.data import TensorDataset
from torchmetrics import classification as tc

from flare_common import Site
from flare_common.errors import UnfitError
from rigs import tiny_task

INPUTS, LABELS = tiny_task.points(900, 7).tensors
INPUTS = INPUTS + 3 * torch.randn(INPUTS.shape, generator=torch.Generator().manual_seed(0))
INPUTS[:3] *= 100  # Any model is certain of these.
SHARES = LABELS.argsort(stable=True).split([40, 560, 300])
"""The first device holds a single class."""


def validation_data(site):
    return TensorDataset(INPUTS[SHARES[site.index]], LABELS[SHARES[site.index]])


def scorers(site):
    return {
        "auc": tc.MulticlassAUROC(3, thresholds=500),
        "f1": tc.MulticlassF1Score(3, average="macro"),
        "confusion": tc.MulticlassConfusionMatrix(3),
    }


def scored(rig, **parts):
    parts = {"test_data": None, "validation_data": validation_data, "scorers": scorers} | parts
    rig.task = replace(rig.task, **parts)
    for node in rig.devices:
        rig.boot(node)
    return rig.serve(rounds=3, eval_every=3).until().records()[-1]


@torch.no_grad()
def probabilities(rig, rows=slice(None)):
    load_model(model := tiny_task.model(Site()), rig.run.folder / "model.safetensors")
    return model(INPUTS[rows]).softmax(1)


def test_auc_f1_and_confusion_are_those_of_all_the_devices_data(rig):
    line, scores = scored(rig), probabilities(rig)
    auc, guesses = sk.roc_auc_score(LABELS, scores, multi_class="ovr"), scores.argmax(1)
    assert (scores == 1).any()  # At the last threshold.
    assert 0.6 < auc < 0.97
    binned = torch.bucketize(scores, torch.linspace(0, 1, 500)[:-1], right=True)
    aucs = [sk.roc_auc_score(label == LABELS, binned[:, label]) for label in range(3)]
    assert line["metrics"]["auc"] == pytest.approx(sum(aucs) / 3, abs=1e-6)
    assert line["metrics"]["f1"] == pytest.approx(sk.f1_score(LABELS, guesses, average="macro"))
    assert line["metrics"]["accuracy"] == pytest.approx(sk.accuracy_score(LABELS, guesses))
    assert line["tables"] == {"confusion": sk.confusion_matrix(LABELS, guesses).tolist()}
    assert line["coverage"] == {"devices": 3, "of": 3, "examples": 900}


def test_a_scorer_that_keeps_predictions_runs_on_the_server_alone(rig):
    exact = {
        "scorers": lambda site: {"exact": tc.BinaryAUROC(), "binned": tc.BinaryAUROC(thresholds=9)},
        "predict": lambda model, batch: (model(batch[0]).softmax(1)[:, 2], batch[1] == 2),
    }
    with pytest.raises(UnfitError, match=r"'exact' keeps every prediction.*thresholds"):
        scored(rig, **exact)
    metrics = scored(rig, **exact, test_data=lambda site: TensorDataset(INPUTS, LABELS))["metrics"]
    assert metrics["exact"] == pytest.approx(
        sk.roc_auc_score(LABELS == 2, probabilities(rig)[:, 2])
    )
    assert metrics["validation_binned"] == pytest.approx(metrics["binned"])
    assert "validation_exact" not in metrics


@pytest.mark.parametrize(
    "spoil",
    [
        lambda scores: scores.ClearField("states"),
        lambda scores: setattr(scores, "states", scores.states[:-40]),
        lambda scores: setattr(scores.totals["loss"], "sum", math.nan),
        lambda scores: setattr(scores.totals["accuracy"], "count", -1),
    ],
)
def test_a_bad_report_is_left_out_whole_and_the_coverage_says_so(rig, spoil, caplog):
    def tamper(node, reply):
        if node == 1 and reply.HasField("scores"):
            spoil(reply.scores)
        return reply

    rig.tamper = tamper
    line, rows = scored(rig), torch.cat(SHARES[::2])
    guesses = probabilities(rig, rows).argmax(1)
    assert line["tables"]["confusion"] == sk.confusion_matrix(LABELS[rows], guesses).tolist()
    assert line["metrics"]["accuracy"] == pytest.approx(sk.accuracy_score(LABELS[rows], guesses))
    assert line["coverage"] == {"devices": 2, "of": 3, "examples": 340}
    assert "device-1: its scores are left out" in caplog.text


def test_a_device_with_nothing_to_score_leaves_the_figure_whole(rig):
    line = scored(rig, validation_data=lambda site: validation_data(site) if site.index else [])
    assert line["coverage"] == {"devices": 3, "of": 3, "examples": 860}
    assert sum(map(sum, line["tables"]["confusion"])) == 860


@pytest.mark.filterwarnings("ignore:Only one class")
def test_an_auc_from_metrics_does_not_pass_for_the_fleets(rig, caplog):
    def metrics(model, batch):
        first = batch[1] == 0
        return {
            "auc": sk.roc_auc_score(first, model(batch[0])[:, 0]),
            "share": first.double().mean(),
        }

    line = scored(rig, scorers=None, metrics=metrics)
    assert line["metrics"] == {
        "auc_batch_mean": None,
        "share": pytest.approx((LABELS == 0).sum() / 900),
    }
    assert line["coverage"]["examples"] == 900
    assert "not the whole set's figure" in caplog.text
    assert "scorers(site)" in caplog.text
