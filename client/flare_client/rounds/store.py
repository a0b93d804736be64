"""What a device keeps on disk: its state of a run."""

import io
import logging
import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flare_client.rounds.residual import Update
from flare_client.rounds.run_state import RunState
from flare_common import codec
from flare_common.errors import DamagedFileError
from flare_common.model.digest import block_digest
from flare_common.model.layout import Role
from flare_common.model.replica import Replica
from flare_common.privacy.disclosure import same_run
from flare_common.protocol.brief import layout_in, read_digests
from flare_common.protocol.wire import round_pb2 as wire
from flare_common.storage.files import replacing
from flare_common.storage.tensor_file import TensorFile, write_tensors

log = logging.getLogger(__name__)


class Store:
    """One file holds a run's state. Downloaded blocks that never change lie beside it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "run.safetensors"
        self._blocks = folder / "blocks"
        self.mark = 0
        """A number that its owner saves with the state."""

    def brief(self) -> wire.Brief | None:
        """The brief of the run whose state is stored."""
        if not self._path.exists():
            return None
        try:
            return wire.Brief.FromString(_to_bytes(TensorFile(self._path).read("brief")))
        except DamagedFileError as error:
            self._set_aside(error)
            return None

    def saved_mark(self) -> int:
        return int(TensorFile(self._path).facts.get("mark", 0)) if self.brief() else 0

    def save(self, run: RunState, ticket: int | None) -> None:
        residual = run.residual
        pending = asdict(residual.pending) if residual.pending else {}
        tensors = {
            "brief": _from_bytes(run.brief.SerializeToString()),
            "replica": run.replica.values,
            "residual": residual.values,
            "pending": _from_bytes(pending.pop("payload", b"")),
        } | {f"memory.{name}": tensor for name, tensor in residual.memory.items()}
        if run.last_payload:
            tensors["moved"] = _from_bytes(run.last_payload)
        learner = {name: part for name, part in run.learner.state().items() if part}
        tensors |= {f"learner.{name}": _packed(part) for name, part in learner.items()}
        facts: dict[str, Any] = {
            "learner": list(learner),
            "round": run.replica.round,
            "whole": run.whole,
            "counted": residual.counted,
            "trained": residual.trained,
            "pending": pending,
            "memory": list(residual.memory),
            "ticket": ticket,
            "mark": self.mark,
        }
        write_tensors(self._path, tensors, facts)

    def restore(self, run: RunState) -> int | None:
        """Fill a new `run` with whatever stored state serves it. Returns the saved ticket."""
        stored, ticket = self.brief(), None
        try:
            if stored is not None and same_run(stored, run.brief):
                ticket = self._load(run)
            self._reuse_blocks(run, None if stored is None or run.replica.round else stored)
        except DamagedFileError as error:
            self._set_aside(error)
            run.replica = run.first_replica(run.replica.values)
            run.forget_delta()
            run.residual.clear(0)
            self._reuse_blocks(run, None)
        return ticket

    def keep_block(self, digest: int, data: bytes) -> None:
        if not (path := self._block_path(digest, len(data))).exists():
            with replacing(path, 0o600) as draft:
                draft.write_bytes(data)

    def _load(self, run: RunState) -> int | None:
        file, residual = TensorFile(self._path), run.residual
        file.read_into("replica", run.replica.values)
        file.read_into("residual", residual.values)
        payload, facts = _to_bytes(file.read("pending")), file.facts
        run.replica = Replica(run.learner.weights, run.replica.values, facts["round"])
        if "moved" in file:
            moved = _to_bytes(file.read("moved"))
            run.remember_delta(moved, codec.decode(moved, run.layout.size))
        run.whole = facts["whole"]
        residual.counted, residual.trained = facts["counted"], facts["trained"]
        residual.pending = Update(payload=payload, **facts["pending"]) if facts["pending"] else None
        residual.memory = {name: file.read(f"memory.{name}") for name in facts["memory"]}
        learner = {}
        for name in facts.get("learner", ()):
            packed = io.BytesIO(file.read(f"learner.{name}").numpy().data)
            try:
                learner[name] = torch.load(packed, "cpu", weights_only=True)
            except pickle.UnpicklingError:
                log.warning("The saved %s hold objects that are unsafe to load, so are new.", name)
        run.learner.restore(learner)
        ticket: int | None = facts["ticket"]
        return ticket

    def _reuse_blocks(self, run: RunState, last_run: wire.Brief | None) -> None:
        """Find blocks of the first model that `model()` did not give, by digest and length."""
        origin = read_digests(run.brief.origin, run.layout)
        wanted = {
            number: (int(origin[number]), block.stop - block.start)
            for number, block in enumerate(run.layout.blocks)
            if origin[number] != run.replica.digests[number]
            and not (run.replica.round and block.tensor.role is Role.TRAINED)
        }
        held = {}
        if wanted and last_run is not None:
            layout = layout_in(last_run)
            replica = torch.empty(layout.size)
            TensorFile(self._path).read_into("replica", replica)
            for block in layout.blocks[: len(layout.block_starts)]:
                data = replica.numpy().view("uint8")[block.start : block.stop]
                held[block_digest(data), len(data)] = data
        for number, key in wanted.items():
            if key in held:
                run.write_block(number, held[key].tobytes(), self.keep_block)
            elif (path := self._block_path(*key)).exists():
                if path.stat().st_size == key[1]:
                    run.replica.write_block(number, path.read_bytes())
                if run.replica.digests[number] != key[0]:
                    path.unlink()
                    run.whole = False
        for path in {*self._blocks.glob("*")} - {self._block_path(*k) for k in wanted.values()}:
            path.unlink()

    def _block_path(self, digest: int, length: int) -> Path:
        return self._blocks / f"{digest:016x}-{length}"

    def _set_aside(self, error: DamagedFileError) -> None:
        log.warning("%s This device starts its part in the run afresh.", error)
        self._path.replace(self._path.with_suffix(".damaged"))


def _packed(value: object) -> Tensor:
    torch.save(value, packed := io.BytesIO())
    return torch.frombuffer(packed.getbuffer(), dtype=torch.uint8)


def _from_bytes(data: bytes) -> Tensor:
    return torch.tensor(np.frombuffer(data, np.uint8))


def _to_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()
