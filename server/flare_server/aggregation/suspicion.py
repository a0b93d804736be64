"""Naming a device whose data or updates are wrong, and not one whose data is merely its own.

Under skewed data every device's updates oppose the others', so disagreement proves nothing. What
tells a mislabelled device apart is that the model learns everyone's data but its. Each sign below
is therefore measured against the fleet's median and spread, and must last.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flare_server.aggregation.influence import Contribution
from flare_server.aggregation.standing import Reason, Standing

REASONS: tuple[Reason, ...] = ("data scale", "noise", "misfit", "oversized")
"""A device that shows several signs is named for the first."""

FEWEST_PEERS = 3
NEWEST_SHARE = 0.2
"""Of each running mean."""
STRIKES = 20
"""Updates with a sign, less those without, at which a device is named. At 0 it is cleared."""
DEVIATIONS = 6.0
"""Median absolute ones: four standard deviations."""
FAR = 5.0
LOSS_RATIO, ROUND_LOSS_RATIO = 2.0, 1.2
UNLEARNT, POOR = 0.75, 0.1
"""Shares of the first model's loss."""
STUCK_FALL = 2.0
"""From its peak since the device began to stand out."""
FAIR_SAY = 1 / 3
CLUSTERED = 0.3
FEWEST_GAPS = 8

MEANS = ("start_loss", "round_loss", "size", "clustering", "data_scale", "say")
EVIDENCE = np.dtype([(name, "<f8") for name in (*MEANS, "peak", "strikes")])
"""The journal stores this layout. NaN stands for nothing seen yet."""
BLANK = np.array([(*[np.nan] * len(MEANS), np.nan, 0)], EVIDENCE).tobytes()

Column = NDArray[np.float64]
Mask = NDArray[np.bool_]
Table = NDArray[np.void]


class Yardstick(NamedTuple):
    """What the run as a whole gives to measure by."""

    round: int
    first_loss: float
    usual_norm: float
    weights: int
    discounts: bool
    """Whether a suspect may lose weight."""
    from_scratch: bool = True


def review(
    senders: Sequence[Standing],
    sent: Sequence[Contribution],
    others: Sequence[Standing],
    run: Yardstick,
) -> list[int]:
    """Add each update to its sender's standing. Returns the senders whose suspicion changed."""
    rows = bytearray().join([device.evidence or BLANK for device in (*senders, *others)])
    fleet = np.frombuffer(rows, EVIDENCE)
    own = fleet[: len(senders)]
    for name, seen in zip(MEANS, _observe(senders, sent, run), strict=True):
        mean = own[name] + NEWEST_SHARE * (seen - own[name])
        own[name] = np.where(np.isnan(mean), np.fmax(seen, own[name]), mean)

    misfit, unlearnt = _misfit(own, fleet, run)
    noise = _noise(own, fleet)
    signs = np.stack([_odd_scale(own, fleet), noise, misfit, own["size"] > np.log(FAR)])
    shown = signs.any(0)
    own["strikes"] = np.clip(own["strikes"] + np.where(shown, 1, -1), 0, STRIKES)
    # A device that seldom counts is not learnt for that reason alone, and must not count less.
    heard = own["say"] >= FAIR_SAY * _usual(fleet["say"])[0]
    harmful = noise | (unlearnt & heard)

    stored, size = own.tobytes(), EVIDENCE.itemsize
    for at, (device, loss) in enumerate(zip(senders, own["start_loss"].tolist(), strict=True)):
        device.evidence, device.loss = stored[at * size : (at + 1) * size], loss
    changed = []
    for at in [at for at, device in enumerate(senders) if device.suspicion]:
        senders[at].discounted = run.discounts and bool(harmful[at])
        if not own["strikes"][at]:
            senders[at].suspicion = ""
            changed.append(at)
    for at in np.flatnonzero(own["strikes"] == STRIKES).tolist():
        if not senders[at].suspicion:
            senders[at].suspicion = REASONS[signs[:, at].argmax()]
            senders[at].named_in = run.round
            changed.append(at)
    return changed


def _observe(
    senders: Sequence[Standing], sent: Sequence[Contribution], run: Yardstick
) -> list[Column]:
    """A column for each of MEANS."""
    norms = np.array([update.norm for update in sent])
    waits = [update.round - device.counted for device, update in zip(senders, sent, strict=True)]
    size = np.log(np.clip(norms / (run.usual_norm or 1), FAR**-2, FAR**2))
    return [
        np.array([update.start_loss for update in sent]),
        np.array([update.loss for update in sent]),
        size,
        _clustering(sent, run.weights),
        np.array([update.data_scale for update in sent]),
        np.array([update.examples for update in sent]) / np.maximum(waits, 1),
    ]


def _clustering(sent: Sequence[Contribution], weights: int) -> Column:
    """How much closer together an update's entries lie than chance would put them, as a logarithm.

    Gradients gather in a few layers and units. Between entries drawn evenly, the mean logarithm of
    a gap is that of the mean gap less Euler's constant.
    """
    none = np.zeros(1, np.int64)
    named = [
        none
        if (e := update.entries) is None or e.indices is None or not e.indices.size
        else e.indices
        for update in sent
    ]
    counts = np.array([*map(len, named)])
    starts = np.cumsum(counts) - counts
    gaps = np.diff(np.concatenate(named), prepend=0)
    gaps[starts] = 1
    seen = np.add.reduceat(np.log(gaps), starts) / np.maximum(counts - 1, 1)
    by_chance = np.log(weights / counts) - np.euler_gamma
    # Gaps are whole numbers, so that law fails where much of the model is sent.
    telling = (counts > FEWEST_GAPS) & (counts * FEWEST_GAPS < weights)
    return np.where(telling, by_chance - seen, np.nan)


def _misfit(own: Table, fleet: Table, run: Yardstick) -> tuple[Mask, Mask]:
    """Whose loss stands far above the fleet's and stays there, and whose is an untrained one's."""
    loss, first, (usual, spread) = own["start_loss"], run.first_loss, _usual(fleet["start_loss"])
    learning, far = usual < UNLEARNT * first, _above(loss, usual, FAR)
    stands_out = _above(loss, usual, LOSS_RATIO) | (loss > first) if learning else far.copy()
    stands_out &= loss - usual > spread
    # A device with a few classes of its own starts each round badly, but fits them in a step.
    stands_out &= _above(own["round_loss"], _usual(fleet["round_loss"])[0], ROUND_LOSS_RATIO)
    own["peak"] = np.where(stands_out | (own["strikes"] > 0), np.fmax(own["peak"], loss), np.nan)
    unlearnt = stands_out & (loss >= UNLEARNT * first)
    if not (learning and run.from_scratch):
        # The first loss may be a trained model's. Then news that is slow to learn can look wrong.
        return unlearnt & far, np.zeros_like(unlearnt)
    # A regression's first loss is mostly its targets' offset, which is learnt from any labels.
    stuck = far & (loss >= np.maximum(own["peak"] / STUCK_FALL, POOR * first))
    return unlearnt | (stands_out & stuck), unlearnt


def _above(values: Column, usual: float, ratio: float) -> Mask:
    return values - usual > (ratio - 1) * abs(usual)


def _noise(own: Table, fleet: Table) -> Mask:
    usual = _usual(fleet["clustering"])[0]
    # With nothing left to learn, a device sends rounding errors or weight decay, which do no harm.
    audible = own["size"] > -np.log(FAR)
    found: Mask = (usual > CLUSTERED) & (own["clustering"] < usual / 4) & audible
    return found


def _odd_scale(own: Table, fleet: Table) -> Mask:
    usual, spread = _usual(fleet["data_scale"])
    found: Mask = np.abs(own["data_scale"] - usual) > max(np.log(FAR), spread)
    return found


def _usual(values: Column) -> tuple[float, float]:
    """The median, and how far from it is too far for chance. NaN where too few devices tell."""
    known = values[~np.isnan(values)]
    if len(known) < FEWEST_PEERS:
        return np.nan, np.nan
    middle = float(np.median(known))
    return middle, DEVIATIONS * float(np.median(np.abs(known - middle)))
