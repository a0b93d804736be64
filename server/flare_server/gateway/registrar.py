"""Keeps the directory and the fleet's register in step, without holding up the event loop."""

import asyncio
import logging
import time
from collections.abc import Sequence

from flare_common.errors import FlareError
from flare_common.protocol.wire.link_pb2 import Refusal
from flare_server.fleet.register import Fleet, Refused
from flare_server.gateway.directory import Directory
from flare_server.gateway.few_warnings import FewWarnings

log = logging.getLogger(__name__)

_CLAIMS_AT_ONCE = 2000
_LABELS_SHARE = 0.02
"""Of the time. Looking for relabelled devices reads the whole register."""


class Registrar:
    """With no fleet it lets anyone in."""

    def __init__(self, fleet: Fleet | None, directory: Directory) -> None:
        self._fleet, self._directory = fleet, directory
        self._claimed = asyncio.Event()
        directory.on_claim = self._claimed.set
        self._warn = FewWarnings(log)
        self._labels_due = 0.0

    async def check_claims(self) -> None:
        """Those who come while the disk is busy share the next transaction."""
        unchecked = self._directory.unchecked
        while await self._claimed.wait():
            seats = [seat for seat in unchecked[:_CLAIMS_AT_ONCE] if seat.open]
            del unchecked[:_CLAIMS_AT_ONCE]
            if not unchecked:
                self._claimed.clear()
            outcomes: Sequence[list[str] | Refused] = [[]] * len(seats)
            try:
                if self._fleet:
                    claims = [seat.claim for seat in seats]
                    outcomes = await asyncio.to_thread(self._fleet.admit_all, claims)
            except FlareError as error:
                self._warn("Cannot admit devices. %s", error)
                outcomes = [Refused(Refusal.BUSY)] * len(seats)
            for seat, outcome in zip(seats, outcomes, strict=True):
                self._directory.checked(seat, outcome)

    async def watch(self, every: float) -> None:
        """Drop the revoked and the relabelled, for as long as the run is served."""
        while True:
            await asyncio.sleep(every)
            await self.record_contacts()
            if self._fleet is None:
                continue
            try:
                self._directory.revoke(await asyncio.to_thread(self._fleet.revoked))
                if self._directory.label and time.monotonic() >= self._labels_due:
                    await self._drop_relabelled(self._fleet, self._directory.label)
            except FlareError as error:
                self._warn("Cannot check for revoked devices. %s", error)

    async def record_contacts(self) -> None:
        heard, self._directory.contacts = self._directory.contacts, []
        if self._fleet is None:
            return
        try:
            for contacts in heard:
                await asyncio.to_thread(self._fleet.record, contacts)
        except FlareError as error:
            self._warn("Cannot bring the fleet's register up to date. %s", error)

    async def _drop_relabelled(self, fleet: Fleet, label: str) -> None:
        began, seated = time.monotonic(), list(self._directory.seated.values())
        labelled = await asyncio.to_thread(fleet.labelled, label)
        for seat in seated:
            if seat.chosen != (seat.claim.identity in labelled):
                self._directory.drop(seat)  # It dials again, and is seated anew.
        self._labels_due = began + (time.monotonic() - began) / _LABELS_SHARE
