"""A run as it stands in its folder, and the committing of its rounds."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

import numpy as np

from flare_common import codec
from flare_common.algorithms.base import WeightedUpdate
from flare_common.errors import FlareError
from flare_common.model.layout import Layout
from flare_common.model.rounding import Grids
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import Settings
from flare_common.site import Site
from flare_common.task import Task
from flare_server.aggregation import suspicion
from flare_server.aggregation.global_model import GlobalModel, ModelAt
from flare_server.aggregation.influence import Contribution, weigh
from flare_server.aggregation.standing import EXPLANATIONS
from flare_server.planning.choice import Choice
from flare_server.storage import privacy
from flare_server.storage.checkpoints import Checkpoints
from flare_server.storage.journal import CountedUpdate, Journal, Round
from flare_server.storage.kept_models import KeptModels
from flare_server.storage.metrics_file import Record
from flare_server.storage.roster import DeviceRecord, Roster

log = logging.getLogger(__name__)

EXPLODED_LOSS = 1000.0
NO_DEVICE = 0
SMALL_ROUND = 16
"""The devices of a small round are compared with all who have counted recently."""


@dataclass
class Run:
    """All that outlasts the process. `opening.open_run` makes one, and only `commit` moves it."""

    folder: Path
    task: Task
    site: Site
    settings: Settings
    brief: wire.Brief
    grids: Grids
    """The first model's rounding."""
    model: GlobalModel
    journal: Journal
    checkpoints: Checkpoints
    kept: KeptModels
    devices: Roster
    record: Record
    """The last round's."""
    choice: Choice
    """How `settings` came about."""
    waits: bool = True
    """Whether the pace is kept, and not merely reported as in a simulation."""
    ending: str = ""
    """What the operator should know of how it has ended."""

    @property
    def layout(self) -> Layout:
        return self.model.weights.layout

    @property
    def round(self) -> int:
        return self.model.replica.round

    @property
    def every(self) -> float:
        """The seconds that are really left between rounds just now."""
        wait = self.journal.facts.schedule.wait
        return self.settings.every if wait is None else wait

    @property
    def complete(self) -> bool:
        return self.settings.rounds is not None and self.round >= self.settings.rounds

    @property
    def exploded(self) -> bool:
        """Whether the last round's loss says that its model is not worth keeping."""
        first = abs(self.journal.facts.first_loss or 0)
        return bool((self.record.get("train_loss") or 0) > EXPLODED_LOSS * max(first, 1))

    @property
    def loss_ratio(self) -> float:
        """The fleet's training loss over its first, as the float32 that devices are sent."""
        first, last = self.journal.facts.first_loss, self.record.get("train_loss")
        ratio = last / first if first and last and min(first, last) > 0 else 1.0
        return float(np.float32(min(max(ratio, 1e-6), 1e3)))

    def commit(
        self, arrived: Mapping[DeviceRecord, Contribution], measure: Callable[[], Record]
    ) -> None:
        """Aggregate a round and put it on disk. After an error the run must be opened anew."""
        model, facts = self.model, self.journal.facts
        # Sorted by content, so that neither arrival order nor device ids change the rounding.
        in_order = sorted(arrived.items(), key=lambda e: (e[1].examples, e[0].discounted))
        in_order.sort(key=lambda each: each[1].payload)
        devices, contributions = zip(*in_order, strict=True)
        updates = self._weigh(devices, contributions)
        private = self.settings.epsilon is not None
        if not private:  # The signs of a suspect are withheld, or drowned in noise.
            self._review(devices, contributions)
        self.devices.count(devices, [sent.round for sent in contributions])
        noises = private and self.settings.privacy_unit == "device"
        compressor = model.algorithm.compressor(self.layout, self.settings)
        counted = []
        if compressor.keeps_residual or model.aggregator.state:
            # With no weight it serves to restore its device, and is never replayed.
            counted = [
                CountedUpdate(d.id, sent.round, 0.0 if noises else u.weight, u.scale, sent.payload)
                for d, sent, u in zip(devices, contributions, updates, strict=True)
            ]
        fleet = self.devices.ever_counted
        if noises:
            mean = privacy.noised(contributions, self.layout.size, self.settings, facts, self.round)
            updates, fleet = [WeightedUpdate(mean)], 1
            if model.aggregator.state:
                payload = codec.encode_floats(mean, self.layout.size)
                counted.append(CountedUpdate(NO_DEVICE, self.round + 1, 1.0, 1.0, payload))
        model.apply(model.aggregate(updates, fleet))
        self.checkpoints.bytes_since += len(model.delta) + sum(len(c.payload) for c in counted)

        loss = median_low(sent.loss for sent in contributions)
        self.record = {"round": self.round, "devices": len(devices)} | measure()
        self.record["train_loss"] = None if private else float(f"{loss:.6g}")
        if private:
            self.record["epsilon"] = privacy.most_spent(self.devices, self.settings, facts)
        if facts.changed:
            self.record["changed"] = facts.changed
        if facts.first_loss is None:
            facts.first_loss = loss
        facts.changed, facts.unreported_down_bytes, facts.state = {}, 0, "running"
        with self.journal.transaction():
            self.journal.put_round(
                Round(self.round, model.delta, str(model.digest), fleet), counted
            )
            self.journal.put_record(self.record)
            self.save()

    def _weigh(
        self, devices: Sequence[DeviceRecord], sent: Sequence[Contribution]
    ) -> list[WeightedUpdate]:
        facts, suspect_weight = self.journal.facts, self.settings.suspect_weight
        discounts = [suspect_weight if device.discounted else 1.0 for device in devices]
        if self.settings.protects_examples and self.round < privacy.SETTLING_ROUNDS:
            facts.usual_norm = 0
        updates, facts.usual_norm = weigh(
            sent, discounts, self.model.algorithm, facts.usual_norm, facts.peak_norm
        )
        facts.peak_norm = max(facts.peak_norm, facts.usual_norm)
        return updates

    def _review(self, devices: Sequence[DeviceRecord], sent: Sequence[Contribution]) -> None:
        facts, round, others = self.journal.facts, self.round + 1, []
        if facts.first_start_loss is None:
            facts.first_start_loss = facts.first_loss or median_low(s.start_loss for s in sent)
        if len(devices) < SMALL_ROUND:
            recent = self.devices.recent(round)
            others = [d for d in recent if d.outcome != "revoked" and d not in devices]
        run = suspicion.Yardstick(
            round,
            facts.first_start_loss,
            facts.usual_norm,
            self.layout.size,
            discounts=self.model.algorithm.discounts_suspects and self.settings.suspect_weight < 1,
            from_scratch=self.settings.init is None,
        )
        for device in (devices[at] for at in suspicion.review(devices, sent, others, run)):
            if why := EXPLANATIONS.get(device.suspicion):
                log.warning("Device %s is suspect in round %d. %s", device.name, round, why)
            else:
                log.info("Device %s is no longer suspect.", device.name)

    def end(self) -> None:
        """Make this round the last."""
        self.settings = self.settings.model_copy(update={"rounds": self.round})
        self.journal.facts.settings["rounds"] = self.round

    def save(self) -> None:
        """Write the facts and the devices that have changed."""
        self.journal.save(self.devices.unsaved)
        self.devices.unsaved.clear()

    def keep_model(self, record: Record | None = None, earlier: ModelAt | None = None) -> None:
        """Keep the present model or an earlier one, with the figures of its round's record."""
        round, record = earlier.round if earlier else self.round, record or {}
        figures = {key: json.dumps(record.get(key, {})) for key in ("metrics", "coverage")}
        metadata = {"run": self.brief.run.hex(), **figures}
        if self.settings.epsilon is not None:
            metadata["privacy"] = privacy.guarantee(record or self.record, self.settings)
        if recorded := self.journal.round(round):
            metadata["digest"] = recorded.digest
        self.kept.keep(round, self.model.loaded(earlier).exported(), metadata)

    def publish(self) -> int:
        """Write model.safetensors: the best model once `patience` has run, or else the latest."""
        best = self.complete and self.settings.patience is not None
        had_this_round = self.round in self.kept.rounds()
        published = self.kept.publish(best=best)
        if had_this_round and self.round not in self.kept.rounds():  # It proved to be damaged.
            self.keep_model(self.record)
            published = self.kept.publish(best=best)
        if published is None:
            raise FlareError(f"Every model kept in {self.folder} is damaged. Start the run again.")
        if best and (ranking := self.kept.ranking()).best:
            figure = published.describe(ranking.name)
            self.ending = (
                f"model.safetensors is the best model: round {published.round}'s, with {figure}."
            )
            log.info("%s", self.ending)
        return published.round
