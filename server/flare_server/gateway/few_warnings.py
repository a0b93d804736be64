"""Warnings that strangers can cause, and so must not be able to fill the log with."""

import logging
import time

_A_SECOND = 5


class FewWarnings:
    """Logs a few each second, and drops the rest."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._count, self._since = 0, 0.0

    def __call__(self, text: str, *values: object) -> None:
        if (now := time.monotonic()) > self._since + 1:
            self._count, self._since = 0, now
        self._count += 1
        if self._count <= _A_SECOND:
            self._log.warning(text, *values)
