"""Pooled scorers equal one that has seen everything, and take no state on trust."""

import random
import zlib

import numpy as np
import pytest
import safetensors.numpy
import torch
import torchmetrics as tm
from sklearn import metrics as sk
from torchmetrics import classification as tc

from flare_common.errors import UnfitError
from flare_common.learning.scorers import Scorers


class Range(tm.Metric):
    """A user's own, with states that are not sums."""

    def __init__(self):
        super().__init__()
        self.add_state("low", torch.tensor(torch.inf), "min")
        self.add_state("high", torch.tensor(-torch.inf), "max")

    def update(self, outputs, targets):
        self.low, self.high = self.low.min(outputs.min()), self.high.max(outputs.max())

    def compute(self):
        return self.high - self.low


def packed(scorer, *predicted, batch=7):
    device = Scorers({"it": scorer}, on_device=True)
    for parts in zip(*(tensor.split(batch) for tensor in predicted), strict=True):
        device.feed(parts)
    device.flush()
    return device.pack()


def pooled(scorer, outputs, targets):
    shares = zip(outputs.split([20, 130, 150]), targets.split([20, 130, 150]), strict=True)
    server = Scorers({"it": scorer})
    server.pool(iter([server.unpack(packed(scorer, *share)) for share in shares]))
    return server.figures()


torch.manual_seed(0)
CLASSES = torch.randint(3, (300,)).sort().values
LOGITS = torch.randn(300, 3) + torch.eye(3)[CLASSES]
FLAGS, GUESSES = (CLASSES == 2).long(), LOGITS.argmax(1)
VALUES = LOGITS + torch.randn(300, 3)


@pytest.mark.parametrize(
    ("scorer", "outputs", "targets", "expected"),
    [
        (
            tc.BinaryAUROC(thresholds=2000),
            LOGITS[:, 2:],
            FLAGS,
            sk.roc_auc_score(FLAGS, LOGITS[:, 2]),
        ),
        (tc.BinaryF1Score(), LOGITS[:, 2], FLAGS.float(), sk.f1_score(FLAGS, LOGITS[:, 2] > 0)),
        (tc.BinaryRecall(), LOGITS[:, 1:], FLAGS, sk.recall_score(FLAGS, LOGITS[:, 1:].argmax(1))),
        (
            tm.F1Score("multiclass", num_classes=3, average="macro"),
            LOGITS,
            CLASSES,
            sk.f1_score(CLASSES, GUESSES, average="macro"),
        ),
        (
            tc.MulticlassAUROC(3, thresholds=2000),
            LOGITS,
            CLASSES,
            sk.roc_auc_score(CLASSES, LOGITS.softmax(1), multi_class="ovr"),
        ),
        (
            tc.MulticlassRecall(3, average=None),
            LOGITS,
            CLASSES,
            sk.recall_score(CLASSES, GUESSES, average=None),
        ),
        (
            tc.MultilabelF1Score(3),
            LOGITS,
            (VALUES > 0).long(),
            sk.f1_score(VALUES > 0, LOGITS > 0, average="macro"),
        ),
        (tm.R2Score(), LOGITS[:, :1], VALUES[:, 0], sk.r2_score(VALUES[:, 0], LOGITS[:, 0])),
        (tm.ExplainedVariance(), LOGITS, VALUES, sk.explained_variance_score(VALUES, LOGITS)),
        (
            tm.MeanSquaredError(squared=False),
            LOGITS,
            VALUES,
            sk.mean_squared_error(VALUES, LOGITS) ** 0.5,
        ),
        (
            tm.PearsonCorrCoef(),
            LOGITS[:, 0],
            VALUES[:, 0],
            np.corrcoef(LOGITS[:, 0], VALUES[:, 0])[0, 1],
        ),
        (
            1 - tc.MulticlassAccuracy(3, average="micro"),
            LOGITS,
            CLASSES,
            1 - sk.accuracy_score(CLASSES, GUESSES),
        ),
        (Range(), LOGITS, CLASSES, np.ptp(LOGITS.numpy())),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, tm.Metric) else "",
)
def test_pooled_over_unlike_devices_it_equals_the_whole_sets(scorer, outputs, targets, expected):
    assert pooled(scorer, outputs, targets)["it"] == pytest.approx(expected, abs=2e-4)


def test_a_scorer_that_gives_a_dict_gives_a_figure_for_each_key():
    scorer = tm.ClasswiseWrapper(tc.MulticlassRecall(3, average=None), [*"abc"], prefix="of_")
    recalls = sk.recall_score(CLASSES, GUESSES, average=None)
    expected = dict(zip(["it_of_a", "it_of_b", "it_of_c"], recalls, strict=True))
    assert pooled(scorer, LOGITS, CLASSES) == pytest.approx(expected)


def test_a_batch_of_small_logits_is_not_taken_for_probabilities():
    scorers = Scorers({"recall": tc.BinaryRecall()})
    for logit in (0.2, 3.0, 0.3):
        scorers.feed((torch.tensor([logit]), torch.tensor([1])))
    assert scorers.figures() == {"recall": 1}


def test_a_binned_curve_travels_in_a_small_part_of_its_size():
    assert len(packed(tc.BinaryAUROC(thresholds=500), LOGITS[:, 2], FLAGS)) < 500 * 4 * 8 / 20


def test_predictions_never_leave_a_device():
    given = {"exact": tc.BinaryAUROC(), "binned": tc.BinaryAUROC(thresholds=5)}
    assert [*Scorers(given, on_device=True).named] == ["binned"]
    assert [*Scorers(given).named] == ["exact", "binned"]


def forged(array, key="it.confmat"):
    return zlib.compress(safetensors.numpy.save({key: np.array(array)}))


@pytest.mark.parametrize(
    "states",
    [
        b"",
        b"rubbish",
        zlib.compress(bytes(10**7)),
        forged([[1, 2], [3, 4]], "other"),
        forged([1, 2, 3, 4]),
        forged([[1, -2], [3, 4]]),
        forged([[1, 2**62], [3, 4]]),
        forged([[1, np.nan], [3, 4]]),
        forged([[True, True], [True, True]]),
    ],
    ids=range(9),
)
def test_a_state_that_no_device_could_have_is_refused(states):
    server = Scorers({"it": tc.BinaryConfusionMatrix()})
    assert server.unpack(forged([[1, 2], [3, 4]]))["it.confmat"].sum() == 10
    with pytest.raises(ValueError, match="state"):
        server.unpack(states)


def test_a_garbled_state_raises_nothing_but_a_value_error():
    scorer, draw, refused = tc.BinaryAUROC(thresholds=5), random.Random(0), 0
    server, plain = Scorers({"it": scorer}), zlib.decompress(packed(scorer, LOGITS[:, 2], FLAGS))
    for _ in range(500):
        garbled = bytearray(plain)
        garbled[draw.randrange(len(plain))] ^= 1 << draw.randrange(8)
        try:
            assert server.unpack(zlib.compress(garbled))["it.confmat"].min() >= 0
        except ValueError:
            refused += 1
    assert refused > 250


def test_what_is_no_scorer_or_does_not_fit_one_is_refused_with_the_remedy():
    with pytest.raises(UnfitError, match="torchmetrics"):
        Scorers({"auc": sk.roc_auc_score})
    with pytest.raises(UnfitError, match=r"'auc'.*predict\(model, batch\)"):
        Scorers({"auc": tc.BinaryAUROC()}).feed((LOGITS, FLAGS))
