"""Sizes and durations as people type and read them."""

import re
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

BYTES = {"b": 1, "byte": 1, "bytes": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}
SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
LARGEST_SIZE = 10**15
LONGEST_DURATION = 100 * 365 * 86400


def _quantity(text: object, units: dict[str, int] | dict[str, float], example: str) -> float:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?|\.\d+)\s*([a-z]*)", str(text).strip().lower())
    if match and match[2] in units:
        return float(match[1]) * units[match[2]]
    if match and not match[2] and float(match[1]) == 0:
        return 0
    raise ValueError(f"write a number with a unit, such as {example}")


def parse_size(text: object) -> int:
    if (size := _quantity(text, BYTES, "112B or 4kB")) > LARGEST_SIZE:
        raise ValueError("the largest size is a million GB")
    return round(size)


def parse_duration(text: object) -> float:
    if (seconds := _quantity(text, SECONDS, "30s, 10m or 2h")) > LONGEST_DURATION:
        raise ValueError("the longest duration is 100 years")
    return seconds


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


Size = Annotated[int, BeforeValidator(parse_size), PlainSerializer(lambda size: f"{size}B")]
Duration = Annotated[
    float, BeforeValidator(parse_duration), PlainSerializer(lambda seconds: f"{seconds:.3f}s")
]
