"""A run as it stands in its folder, and the committing of its rounds."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
from torch import Tensor

from flare_common.algorithms import find_algorithm
from flare_common.algorithms.base import WeightedUpdate
from flare_common.errors import FlareError
from flare_common.model.entries import Entries
from flare_common.model.weights import Weights, best_processor
from flare_common.protocol.brief import write_brief
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.settings import Settings
from flare_common.site import Site
from flare_common.storage.files import owning
from flare_common.task import Task
from flare_server.aggregation import influence
from flare_server.storage import opening
from flare_server.storage.first_model import load_init
from flare_server.storage.journal import CountedUpdate, DeviceRecord, Journal, Record, journal_path
from flare_server.storage.kept_models import KeptModels
from flare_server.storage.metrics_file import MetricsFile

MAX_PAYLOAD = 900_000_000
"""SQLite holds no longer value."""
EXPLODED_LOSS = 1000.0


@dataclass(slots=True)
class Arrival:
    """An update that waits for its round to close."""

    device: DeviceRecord
    trained_for: int
    message: wire.Update
    entries: Entries | None = None
    norm: float = 0.0


@contextmanager
def open_run(
    folder: Path,
    task: Task,
    settings: Settings,
    data: Path | None = None,
    *,
    durable: bool = True,
    wait: float = 0,
) -> Iterator["Run"]:
    """Begin a run in `folder`, or resume the one there. Waits up to `wait` s for its lock."""
    find_algorithm(settings.algorithm)
    if data is not None and not data.exists():
        raise FlareError(f"--data {data} does not exist.")
    state = journal_path(folder).parent
    with owning(state, wait), closing(Journal(journal_path(folder), durable=durable)) as journal:
        settings = opening.checked_settings(folder, journal, task, settings)
        site = Site(data, state=state / "task", options=settings.task)
        site.state.mkdir(exist_ok=True)
        with closing(Run(folder, journal, task, site, settings)) as run:
            yield run


class Run:
    def __init__(
        self, folder: Path, journal: Journal, task: Task, site: Site, settings: Settings
    ) -> None:
        self.folder = folder
        self.journal = journal
        self.task = task
        self.site = site
        self.algorithm = find_algorithm(settings.algorithm)
        self.kept = KeptModels(folder)
        resuming = journal.last_round() > 0
        model = task.seeded_model(site, settings.seed)
        if settings.init and not resuming:
            load_init(model, settings.init)
        self.weights = Weights(model, best_processor())
        self.layout = self.weights.layout
        self.settings = settings.for_model(self.layout.size, len(self.layout.trained))
        self.compressor = self.algorithm.compressor(self.layout, self.settings)
        if self.compressor.limit > MAX_PAYLOAD:
            raise FlareError("An update could exceed the limit of 900 MB. Send fewer entries.")
        changes: dict[str, Any] = {}
        if resuming:
            self.model, changes = opening.resume(folder, journal, self.weights, self.settings)
        else:
            self.model = opening.begin(folder, journal, task, self.weights, self.settings)
        self.facts = journal.facts()
        self.buffers: dict[str, Tensor] = {}
        self.buffers_round = -1
        """The round that they were measured for."""
        if resuming and (kept := self.kept.newest([s.name for s in self.layout.travelling])):
            self.buffers_round, self.buffers = kept
        origin = np.frombuffer(bytes.fromhex(self.facts["origin"]), dtype=np.uint64)
        run_id = bytes.fromhex(self.facts["run"])
        self.brief = write_brief(run_id, task, self.settings, self.layout, origin)
        self.devices = {device.identity: device for device in journal.devices()}
        for device in self.devices.values():
            if device.state != "revoked":
                device.state = "finished" if device.finished == self.round > 0 else "offline"
        self._changed_devices = set(self.devices.values())
        self.save(
            settings=self.settings.model_dump(mode="json"),
            layout=wire.Brief(tensors=self.brief.tensors).SerializeToString().hex(),
            state="waiting",
            changed=self.facts.get("changed", {}) | changes,
        )
        if not resuming:
            self.keep_model({})  # The last good model, should the first rounds diverge.
        records = journal.records()
        self.record: Record = records[-1] if records else {}
        """The last round's."""
        # A line that is out must not change just because new settings would have evaluated it.
        due = self.evaluation_due and (self.complete or not self.facts["changed"])
        self.reported = not self.record or "metrics" in self.record or not due
        if self.complete and self.round not in self.kept.rounds():
            self.reported = False  # The final model is made by evaluating it.
        self._lines = MetricsFile(
            folder, self.facts["forgotten"], records if self.reported else records[:-1]
        )

    @property
    def round(self) -> int:
        return self.model.replica.round

    @property
    def complete(self) -> bool:
        return self.settings.rounds is not None and self.round >= self.settings.rounds

    @property
    def has_buffers(self) -> bool:
        """Whether the model can be evaluated and exported as it stands."""
        return not self.layout.travelling or self.buffers_round == self.round

    @property
    def exploded(self) -> bool:
        """Whether the last round's loss says that its model is not worth keeping."""
        first = abs(self.facts.get("first_loss", 0))
        return bool(self.record.get("train_loss", 0) > EXPLODED_LOSS * max(first, 1))

    @property
    def evaluation_due(self) -> bool:
        return self.evaluates(self.round)

    @property
    def evaluation_needs_devices(self) -> bool:
        return bool(self.layout.travelling) or self.task.validation_data is not None

    def evaluates(self, round: int) -> bool:
        settings = self.settings
        interval = min(50, max(1, (settings.rounds or 500) // 10))
        if settings.every >= 60:
            interval = min(interval, 10) if self.evaluation_needs_devices else 1
        return round == settings.rounds or round % (settings.eval_every or interval) == 0

    @property
    def loss_ratio(self) -> float:
        """The fleet's training loss over its first, as the float32 that devices are sent."""
        first, last = self.facts.get("first_loss"), self.record.get("train_loss")
        ratio = last / first if first and last and min(first, last) > 0 else 1.0
        return float(np.float32(min(max(ratio, 1e-6), 1e3)))

    def device(self, identity: str) -> DeviceRecord:
        if identity not in self.devices:
            self.devices[identity] = DeviceRecord(len(self.devices) + 1, identity)
        return self.devices[identity]

    def mark(self, device: DeviceRecord, state: str) -> None:
        device.state = state
        self._changed_devices.add(device)

    def commit(self, arrivals: Sequence[Arrival], measure: Callable[[], Record]) -> None:
        """Aggregate a round and put it on disk. After an error the run must be opened anew."""
        # Sorted by content, so that neither arrival order nor device ids change the rounding.
        arrivals = sorted(arrivals, key=lambda a: (a.message.payload, a.message.examples))
        norms = [arrival.norm for arrival in arrivals]
        peak_norm = self.facts.get("peak_norm", 0.0)
        usual_norm = influence.usual_norm(norms, self.facts.get("usual_norm", 0.0), peak_norm)
        updates = self._weigh(arrivals, self.algorithm.norm_limit * usual_norm)
        for arrival in arrivals:
            arrival.device.counted = arrival.trained_for
            arrival.device.updates += 1
            self._changed_devices.add(arrival.device)
        counted = [
            CountedUpdate(a.device.id, a.trained_for, u.weight, u.scale, a.message.payload)
            for a, u in zip(arrivals, updates, strict=True)
            if self.compressor.keeps_residual or self.model.aggregator.state
        ]
        fleet = sum(device.updates > 0 for device in self.devices.values())
        round = self.model.advance(updates, fleet, sum(len(c.payload) for c in counted))
        loss = median_low(arrival.message.loss for arrival in arrivals)
        self.record = {"round": round.round, "devices": len(arrivals)} | measure()
        self.record["train_loss"] = float(f"{loss:.6g}")
        if self.facts["changed"]:
            self.record["changed"] = self.facts["changed"]
        self.reported = False
        with self.journal.transaction():
            self.journal.put_round(round, counted)
            self.journal.put_record(self.record)
            self._put(
                first_loss=self.facts.get("first_loss", loss),
                usual_norm=usual_norm,
                peak_norm=max(peak_norm, usual_norm),
                changed={},
                unreported_down_bytes=0,
                state="running",
            )

    def report(self) -> None:
        """Publish the last round's record, to which evaluation may have added."""
        if "metrics" in self.record:
            with self.journal.transaction():
                self.journal.put_record(self.record)
        self._lines.append(self.record)
        self.reported = True
        if self.model.snapshot_due:
            self._lines.flush()
            self.model.snapshot()
            through = self.model.snapshots.rounds()[0]
            with self.journal.transaction():
                self.journal.forget(through, 4 * self.layout.size)
                self._put(forgotten=through)

    def keep_model(self, metrics: Mapping[str, float | None]) -> None:
        self.weights.load(self.model.replica.values, self.buffers)
        metadata = {"round": self.round, "run": self.facts["run"], "metrics": json.dumps(metrics)}
        self.weights.export(self.kept.path(self.round), metadata)
        self.kept.thin()

    def save(self, **facts: Any) -> None:
        """Write these facts and the devices that have changed."""
        if facts or self._changed_devices:
            with self.journal.transaction():
                self._put(**facts)

    def close(self) -> None:
        self._lines.close()

    def _put(self, **facts: Any) -> None:
        self.journal.put_facts({k: v for k, v in facts.items() if self.facts.get(k, ...) != v})
        self.facts |= facts
        self.journal.put_devices(self._changed_devices)
        self._changed_devices.clear()

    def _weigh(self, arrivals: Sequence[Arrival], limit: float) -> list[WeightedUpdate]:
        entries = [arrival.entries for arrival in arrivals if arrival.entries is not None]
        weights = [1.0] * len(arrivals)
        if self.algorithm.weighs_by_examples:
            weights = influence.weights_by_examples([a.message.examples for a in arrivals])
        return [
            WeightedUpdate(update, weight, influence.scale_within(a.norm, limit))
            for update, weight, a in zip(entries, weights, arrivals, strict=True)
        ]
