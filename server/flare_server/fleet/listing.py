"""`flare-server devices`: the register, for a terminal."""

from collections.abc import Sequence

from flare_common.console.progress import format_duration
from flare_common.errors import printable
from flare_server.fleet.register import Member
from flare_server.wording import aligned

COLUMNS = ("Device", "Identity", "Labels", "Last contact", "Pack", "Software")


def as_text(members: Sequence[Member], now: float) -> str:
    if not members:
        return "No device has enrolled. 'flare-server invite' lets some in."
    rows = [_row(member, now) for member in sorted(members, key=lambda member: member.name)]
    return "\n".join(printable(line, len(line)) for line in aligned([COLUMNS, *rows]))


def _row(member: Member, now: float) -> tuple[str, ...]:
    heard = member.last_contact and f"{format_duration(max(1, now - member.last_contact))} ago"
    name = member.name + " (revoked)" * member.revoked
    cells = name, member.identity, ",".join(member.labels), heard, member.pack, member.software
    return tuple(cell or "-" for cell in cells)
