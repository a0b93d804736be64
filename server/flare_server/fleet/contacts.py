"""What a gateway hears of devices, gathered so that the register is seldom written."""

import time

from flare_common.errors import printable
from flare_server.fleet.register import Contact

SAVE_EVERY = 30.0
SAVES_A_SECOND = 30
"""So that the signs of life of thousands cost the run little."""
_TEXT_LENGTH = 100


class Contacts:
    """News of what a device runs is due at once, and a mere sign of life can wait."""

    def __init__(self) -> None:
        self._unsaved: dict[str, Contact] = {}
        self._heard: dict[str, float] = {}
        self._taken = time.monotonic()

    def note(self, identity: str, software: str = "", pack: str | None = None) -> None:
        now = self._heard[identity] = time.time()
        if software:  # A new process, which has no pack until it names one.
            self._unsaved[identity] = Contact(now, printable(software, _TEXT_LENGTH), "")
        if pack is not None:
            known = self._unsaved.get(identity, Contact(now))
            self._unsaved[identity] = Contact(now, known.software, printable(pack, _TEXT_LENGTH))

    def take(self, even_early: bool = False) -> dict[str, Contact]:
        news, self._unsaved = self._unsaved, {}
        wait = max(SAVE_EVERY, len(self._heard) / SAVES_A_SECOND)
        if not even_early and time.monotonic() < self._taken + wait:
            return news
        heard, self._heard, self._taken = self._heard, {}, time.monotonic()
        return {who: news.get(who, Contact(at))._replace(time=at) for who, at in heard.items()}
