"""What a gateway hears of devices, gathered so that the register is seldom written."""

import time
from dataclasses import replace

from flare_common.errors import printable
from flare_server.fleet.register import Contact

SAVE_EVERY = 30.0
_TEXT_LENGTH = 100


class Contacts:
    """News of what a device runs is due at once, and a mere sign of life within half a minute."""

    def __init__(self) -> None:
        self._unsaved: dict[str, Contact] = {}
        self._due = 0.0

    def note(self, identity: str, software: str = "", pack: str | None = None) -> None:
        contact = replace(self._unsaved.get(identity, Contact(0)), time=time.time())
        if software:  # A new process, which has no pack until it names one.
            contact, self._due = Contact(contact.time, printable(software, _TEXT_LENGTH), ""), 0
        if pack is not None:
            contact, self._due = replace(contact, pack=printable(pack, _TEXT_LENGTH)), 0
        self._unsaved[identity] = contact

    def take(self, even_early: bool = False) -> dict[str, Contact]:
        if not even_early and time.monotonic() < self._due:
            return {}
        taken, self._unsaved, self._due = self._unsaved, {}, time.monotonic() + SAVE_EVERY
        return taken
