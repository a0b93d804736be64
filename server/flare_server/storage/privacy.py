"""A run's privacy as its server keeps it: the devices' declarations, or its own noise."""

import json
import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from flare_common.errors import FlareError
from flare_common.model.entries import Entries
from flare_common.model.weights import Weights
from flare_common.privacy.fitness import check_fit_for_privacy, require_opacus
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import NEED_EPSILON, Settings
from flare_common.task import Task
from flare_server.aggregation.influence import Contribution
from flare_server.storage.facts import Facts
from flare_server.storage.metrics_file import Record
from flare_server.storage.roster import DeviceRecord, Draws, Roster

if TYPE_CHECKING:
    from flare_common.privacy.budget import Budget

log = logging.getLogger(__name__)

USUAL_ROUNDS = 200
MOST_MECHANISMS = 4096
SETTLING_ROUNDS = 10
"""Until then a device is still finding its scale, so its earlier updates are no yardstick."""


def fit_for_privacy(
    task: Task, weights: Weights, settings: Settings, facts: Facts, done: int
) -> Settings:
    """Refuse what cannot be private, and return the settings with an end to spread ε over."""
    if settings.epsilon is None:
        for key in NEED_EPSILON:
            if getattr(settings, key) != Settings.model_fields[key].default:
                raise FlareError(f"{key} protects nothing without --epsilon. Add that.")
        return settings
    check_fit_for_privacy(task, weights, settings)
    if task.test_data is None and (settings.best or settings.patience):
        raise FlareError(
            "With --epsilon devices report no scores, so best and patience need test_data."
        )
    rounds = settings.rounds or (done and facts.settings["rounds"]) or USUAL_ROUNDS
    if settings.rounds is None:
        log.info("ε is spread over %d rounds. --rounds changes that.", rounds)
    if settings.privacy_unit == "device" and rounds > done:
        require_opacus()
        from flare_server.aggregation.device_privacy import mechanism_for

        mechanism_for(_budget(settings, facts), rounds - done)
    return settings.model_copy(update={"rounds": rounds})


def check_limit(settings: Settings, facts: Facts, record: Record) -> None:
    """Devices label their exports with `epsilon`, so it must not fall below what is spent."""
    spent = record.get("epsilon", 0)
    if settings.epsilon and settings.epsilon < min(spent, facts.settings["epsilon"]):
        raise FlareError(
            f"epsilon cannot be {settings.epsilon:g}: this run has spent {spent:g}. "
            "Give at least that, or a new folder."
        )


def terms_for(device: DeviceRecord, settings: Settings, round: int, fleet: int) -> wire.Privacy:
    """For the round after `round`."""
    assert settings.rounds is not None
    return wire.Privacy(
        rounds=math.ceil(settings.sample * settings.rounds),
        rounds_left=1 + math.ceil(settings.sample * (settings.rounds - round - 1)),
        fleet=fleet,
        drawn=sum((device.draws or {}).values()),
    )


def note_declaration(roster: Roster, device: DeviceRecord, update: wire.Update) -> bool:
    """Keep a copy of the device's ledger, should it lose its own. False if that makes no sense."""
    draws = Draws(device.draws or {})
    draws |= {key: count for key, count in update.draws.items() if count > draws.get(key, 0)}
    if not 0 <= update.epsilon < math.inf or not 0 < len(draws) <= MOST_MECHANISMS:
        return False
    device.draws, device.epsilon = draws, max(device.epsilon, round(update.epsilon, 4))
    roster.most_epsilon = max(roster.most_epsilon, device.epsilon)
    return True


def noised(
    sent: Sequence[Contribution], size: int, settings: Settings, facts: Facts, done: int
) -> Entries:
    """The round's mean under `privacy_unit=device`. It is charged to `facts`."""
    from flare_server.aggregation import device_privacy

    assert settings.rounds is not None
    mechanism = device_privacy.mechanism_for(_budget(settings, facts), settings.rounds - done)
    facts.draws[mechanism.key] = facts.draws.pop(mechanism.key, 0) + 1
    clip = settings.privacy_clip or facts.update_clip or device_privacy.FIRST_CLIP
    mean, facts.update_clip = device_privacy.noised_mean(sent, size, clip, mechanism.noise)
    return mean


def most_spent(roster: Roster, settings: Settings, facts: Facts) -> float:
    if settings.protects_examples:
        return roster.most_epsilon
    from flare_common.privacy.accounting import rounded_up

    return rounded_up(_budget(settings, facts).spent)


def guarantee(record: Record, settings: Settings) -> str:
    """As JSON, for a model that is no newer than the record."""
    spent = record.get("epsilon", 0.0)
    return json.dumps({"epsilon": spent, "delta": settings.delta, "unit": settings.privacy_unit})


def _budget(settings: Settings, facts: Facts) -> "Budget":
    from flare_common.privacy.budget import Budget  # Only a server that adds noise needs Opacus.

    assert settings.epsilon is not None
    return Budget(settings.epsilon, settings.delta, facts.draws)
