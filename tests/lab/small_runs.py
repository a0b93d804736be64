"""Small tasks built from parts, and what simulating one leaves behind."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_model

from flare_common import Site
from flare_common.console.config import combine
from flare_common.settings import Settings
from flare_common.task import Task
from flare_lab.simulation import simulate
from flare_server.storage.journal import Journal, journal_path
from rigs import tiny_task
from rigs.deployment import records


def task_with(**parts):
    """The tiny task, with these parts in place of its own."""
    own = {name: getattr(tiny_task, name) for name in ("model", "train_data", "test_data")}
    return Task(**own | parts)


def rehearse(task, folder, /, devices=2, **settings):
    settings = combine(Settings, {"rounds": 20, "eval_every": 1000}, settings)
    assert simulate(task, folder, settings, devices)
    return Outcome(task, folder)


@dataclass
class Outcome:
    task: Task
    folder: Path

    @property
    def records(self):
        return records(self.folder)

    @property
    def metrics(self):
        return self.records[-1]["metrics"]

    @property
    def export(self):
        return self.folder / "model.safetensors"

    def first_model(self):
        return self.task.seeded_model(Site(), 0).eval()

    def model(self):
        model = self.task.seeded_model(Site(), 12345).eval()
        load_model(model, self.export)
        return model

    @torch.no_grad()
    def exported_accuracy(self):
        inputs, labels = self.task.test_data(Site()).tensors
        return (self.model()(inputs).argmax(1) == labels).double().mean().item()

    def devices(self):
        return {device.name: device for device in self._read(Journal.devices)}

    def facts(self):
        return self._read(lambda journal: journal.facts)

    def _read(self, what):
        journal = Journal(journal_path(self.folder))
        try:
            return what(journal)
        finally:
            journal.close()
