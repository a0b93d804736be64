"""Packs, sound and unsound, and a fleet whose devices are given only an invite and a key."""

import io
import json
import warnings
import zipfile
from itertools import count

from flare_common.packs.archive import MANIFEST, sealed
from flare_common.packs.keys import write_new_key
from flare_common.packs.packing import pack_task
from rigs.deployment import TINY_TASK, Deployment

OTHER_MODEL = """
def model(site):
    return nn.Sequential(nn.Linear(20, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 3))
"""


def zipped(entries, method=zipfile.ZIP_DEFLATED, **manifest):
    """A pack's body with whatever entries it is given, made without the product's writer."""
    manifest = json.dumps({"format": 1, "task": "task.py", "serial": 1} | manifest)
    with warnings.catch_warnings(action="ignore"), io.BytesIO() as packed:
        with zipfile.ZipFile(packed, "w") as archive:
            for name, content in [(MANIFEST, manifest), *entries]:
                entry = zipfile.ZipInfo(name) if isinstance(name, str) else name
                archive.writestr(entry, content, method)
            archive.comment = bytes(192)
        return packed.getvalue()[:-192]


def signed(key, entries=(), **manifest):
    return sealed(zipped([("task.py", "pass"), *entries], **manifest), key)


class Field(Deployment):
    def __enter__(self):
        super().__enter__()
        self.key, self._serials = self.folder / "signing.key", count(1)
        self.public_key = write_new_key(self.key)
        return self

    def serve(self, name, code="", *arguments, included=()):
        """Start a run of the tiny task, with `code` added and its data in a file beside it."""
        source = self.folder / "sources"
        source.mkdir(exist_ok=True)
        (source / "clouds.py").write_bytes(TINY_TASK.read_bytes())
        heading = "from torch import nn\nfrom clouds import model, test_data, train_data\n"
        (source / f"{name}.py").write_text(heading + code)
        self.task, self.run = str(self.folder / f"{name}.flare"), self.folder / f"run-{name}"
        output = self.folder / f"{name}.flare"
        pack_task(source / f"{name}.py", self.key, output, next(self._serials), included)
        return self.server("--status", "off", *arguments)

    def export(self, index):
        return self.folder / f"export-{index}.safetensors"

    def trusting_device(self, index, count, *arguments, **where):
        given = "--trust", self.public_key, "--stay", "--export", self.export(index)
        return self.device(index, count, *given, *arguments, **where)
