"""A run remembers its fleet, so that a slip or a restored backup cannot change who takes part."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path

from flare_common.errors import FlareError, TransientError
from flare_common.storage.files import replacing
from flare_server.fleet.register import Fleet, usual_folder

log = logging.getLogger(__name__)

FORMAT = 1
FILE = "fleet.json"


def fleet_of_run(
    state: Path, named: Path | None, insecure: bool, met: Mapping[str, bool]
) -> Fleet | None:
    """Open the fleet of the run whose state folder this is.

    `met` has the identities of the run's devices, and for each whether it is revoked.
    """
    note = state / FILE
    members = {identity for identity in met if re.fullmatch("[0-9a-f]{15}", identity)}
    home, authority = _recall(note)
    folder = named or home or usual_folder()
    fleet = None if insecure else Fleet.existing(folder)
    if members and home and (fleet is None or fleet.authority.hex() != authority):
        escape = f"To change the run's fleet for good, delete {note}."
        if insecure:
            raise FlareError(f"This run has a fleet, so leave out --insecure. {escape}")
        if fleet is None and folder.expanduser().absolute() == home:  # Perhaps not mounted yet.
            raise TransientError(
                f"This run's fleet is no longer in {home}. Bring it back, or name its new place "
                f"with --fleet. {escape}"
            )
        raise FlareError(
            f"{folder} does not hold this run's fleet, which was last in {home}. "
            f"Name that one with --fleet. {escape}"
        )
    if insecure:
        note.unlink(missing_ok=True)
        return None
    # A run that has no note can still tell its fleet by the devices.
    if members and not (
        named or home or (fleet and members & {d.identity for d in fleet.devices()})
    ):
        raise FlareError(
            f"This run's devices are not of the fleet in {folder}. Name theirs with --fleet, or "
            "pass --insecure if they have none."
        )
    fleet = fleet or Fleet(folder)
    if forgotten := {identity for identity in members if met[identity]} - fleet.revoked():
        fleet.shut_out(forgotten)
        log.warning(
            "The fleet seems restored from a backup. Revoked again: %s.",
            ", ".join(sorted(forgotten)),
        )
    now = fleet.folder.absolute(), fleet.authority.hex()
    if now != (home, authority):
        with replacing(note) as draft:
            draft.write_text(json.dumps({"format": FORMAT, "folder": str(now[0]), "key": now[1]}))
    return fleet


def _recall(note: Path) -> tuple[Path | None, str]:
    try:
        fields = json.loads(note.read_bytes())
        if fields["format"] != FORMAT:
            raise ValueError(f"it has format {fields['format']}, not {FORMAT}")
        return Path(fields["folder"]), fields["key"]
    except FileNotFoundError:
        return None, ""
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FlareError(
            f"Cannot read {note} ({error}). Delete it, and name the run's fleet with --fleet."
        ) from error
