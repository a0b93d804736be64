"""A copy of the global model, with digests that prove it equal to the server's."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flare_common.model.digest import WORD_KEYS, block_digest, model_digest
from flare_common.model.entries import Entries
from flare_common.model.layout import Role
from flare_common.model.weights import Weights


class Replica:
    """The global model at one round. A sparse delta costs it only the entries that change."""

    def __init__(self, weights: Weights, values: Tensor, round: int = 0) -> None:
        self.layout = weights.layout
        self.values = values
        """The trained weights, flat and float32."""
        self.round = round
        self._origin = weights.origin
        self.digests = np.zeros(len(self.layout.blocks), dtype=np.uint64)
        """One for each block. Replaced when it changes, so an old one can be kept."""
        self._refresh(range(len(self.layout.blocks)))

    @property
    def digest(self) -> int:
        return model_digest(self.digests)

    def apply(self, delta: Entries) -> None:
        """Advance a round. One plain float32 addition rounds alike on every processor."""
        self.round += 1
        change = torch.tensor(delta.values, device=self.values.device)
        if delta.indices is None:
            self.values += change
            self._refresh(range(len(self.layout.block_starts)))
            return
        where = torch.tensor(delta.indices, device=self.values.device)
        before = self.values[where]
        self.values[where] = after = before + change
        blocks = np.searchsorted(self.layout.block_starts, delta.indices, side="right") - 1
        keys = WORD_KEYS[delta.indices - self.layout.block_starts[blocks]]
        self.digests = self.digests.copy()
        np.add.at(self.digests, blocks, keys * (_words(after) - _words(before)))

    def read_block(self, number: int) -> NDArray[np.uint8]:
        return self._bytes(number).cpu().numpy()

    def write_block(self, number: int, data: bytes) -> None:
        self._bytes(number).copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        self._refresh(range(number, number + 1))

    def _bytes(self, number: int) -> Tensor:
        spec, start, stop = self.layout.blocks[number]
        tensor = self.values if spec.role is Role.TRAINED else self._origin[spec.name].detach()
        return tensor.view(-1).view(torch.uint8)[start:stop]

    def _refresh(self, blocks: range) -> None:
        self.digests = self.digests.copy()
        for number in blocks:
            self.digests[number] = block_digest(self.read_block(number))


def _words(values: Tensor) -> NDArray[np.uint64]:
    return values.cpu().numpy().view(np.uint32).astype(np.uint64)
