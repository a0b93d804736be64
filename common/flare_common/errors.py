"""Errors that are shown to a person without a traceback, and the exit codes that go with them."""

import difflib
from collections.abc import Iterable
from pathlib import Path

EXIT_RETRY = 1
EXIT_NEEDS_A_PERSON = 2


class FlareError(Exception):
    """Starting again will not help. The text says what happened and what to do next."""

    exit_code = EXIT_NEEDS_A_PERSON


class TransientError(FlareError):
    """Starting again later may help."""

    exit_code = EXIT_RETRY


class WrongServerError(FlareError):
    """The device cannot work with this server, whose operator may yet mend that."""


class UnfitError(FlareError):
    """The task does something that federated training cannot carry."""


class DamagedFileError(FlareError):
    """A stored file is not as it was written."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged: {cause}.")
        self.path = path


def suggestion(word: str, valid: Iterable[str]) -> str:
    """Name the nearest valid word, or all of them when none is near."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def printable(text: str, limit: int = 300) -> str:
    """Make another machine's text safe for a log line or a terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:limit]).strip()
