"""What traffic costs as a carrier counts it. docs/measurements/traffic.md has the measurements."""

import math

DAY = 86_400
MONTH_DAYS = 30
MONTH = MONTH_DAYS * DAY
SMALLEST_LIMIT = 50_000

IPV4_HEADER, IPV6_HEADER = 52, 72
"""With TCP's, and its timestamps."""
SEGMENT = 1_348
ENVELOPE = 40
"""What a request or a reply holds beside its payload."""
HELD = 100
"""A round's overhead on a connection that stays open: TLS, HTTP/2 and gRPC."""
RECONNECT = 1_650
"""A planned one, over IPv6. Heartbeats are used only where they cost less."""
HEARTBEAT = 315
JOIN = 4_500
"""Enrolling and being greeted."""
SHORTEST_IDLE_LIMIT = 180
"""Seconds for which even a forgetful network keeps an idle connection."""

_SPREAD_DAYS = MONTH_DAYS + 2
"""One more as days are counted whole, and another so that a full month's last day has some room."""
_UNSEEN_SHARE = 0.05
"""For what a device cannot count, such as name look-ups, and for what is on its way."""


def carried(size: int, header: int = IPV6_HEADER) -> int:
    """What one read or write costs with its packets' headers and their acknowledgements."""
    segments = math.ceil(size / SEGMENT)
    return size + header * (segments + math.ceil(segments / 2))


def message(payload: int) -> int:
    return carried(payload + ENVELOPE)


def dearest_overhead(every: float) -> int:
    """What a round costs beyond its two messages, on the worst path that is planned for."""
    return HELD + RECONNECT * (every >= SHORTEST_IDLE_LIMIT)


def daily_bytes(plan: int, spent: float = 0, days_ago: float = 0) -> float:
    """The steady use that fits a plan, of which so much has been spent since so long ago."""
    return max(0, (1 - _UNSEEN_SHARE) * plan - JOIN - spent) / (_SPREAD_DAYS - days_ago)
