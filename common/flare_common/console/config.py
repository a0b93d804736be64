"""Settings from flags and TOML files, with errors that name the key."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from flare_common.errors import FlareError, suggestion

MAX_FILE_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_INTEGER = 2**64

_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"
_TOO_LONG = f"holds a whole number beyond {MAX_INTEGER:.1e}"
# tomllib takes time and memory by the square of the number of parts in a dotted key.
_ENDLESS_KEY = re.compile(r"""(\.[ \t]*+([\w-]++|"(\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+){100}""")


class Frozen(BaseModel):
    """Settings or options that never change, and refuse a key that they do not know."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True
    )


Model = TypeVar("Model", bound=Frozen)


def read_toml(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FlareError(f"{path} is over 1 MB, so it cannot be a settings file.")
        return _parse(path.read_text(encoding="utf-8-sig"), str(path))
    except OSError as error:
        raise FlareError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise FlareError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise FlareError(
            f'{path} is not valid TOML: {error}. Lines look like steps = 8 or uplink = "4kB".'
        ) from error


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `--set KEY=VALUE` flags. A value is a TOML value, or else text."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise FlareError(f"--set {_short(assignment)} has no value. Write --set KEY=VALUE.")
        text = text.strip()
        try:
            toml = text.lower() if text.lower() in ("true", "false") else text
            values[key] = _parse(f"value = {toml}", _short(key))["value"]
        except tomllib.TOMLDecodeError:
            values[key] = text
    return values


def _parse(toml: str, source: str) -> dict[str, Any]:
    if _ENDLESS_KEY.search(toml):
        raise _past_limit(source, _TOO_DEEP)
    try:
        values = tomllib.loads(toml)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise _past_limit(source, _TOO_DEEP) from None
    except ValueError:  # Python reads no whole number of thousands of digits.
        raise _past_limit(source, _TOO_LONG) from None
    _check_limits(values, source)
    return values


def _check_limits(value: object, source: str, depth: int = 0) -> None:
    """Refuse what could later be neither printed nor stored."""
    if depth > MAX_DEPTH:
        raise _past_limit(source, _TOO_DEEP)
    if isinstance(value, int) and abs(value) > MAX_INTEGER:
        raise _past_limit(source, _TOO_LONG)
    if isinstance(value, Mapping | list | tuple):
        for part in (*value, *value.values()) if isinstance(value, Mapping) else value:
            _check_limits(part, source, depth + 1)


def _past_limit(source: str, fault: str) -> FlareError:
    return FlareError(f"{source} {fault}, which no setting can be. Look for a slip in it.")


def _short(text: str) -> str:
    return text if len(text) <= 100 else f"{text[:100]}…"


def combine(model: type[Model], *layers: Mapping[str, Any]) -> Model:
    """Build `model` from layers of values, of which later ones win. `None` means not given."""
    values: dict[str, Any] = {}
    for layer in layers:
        spellings: dict[str, str] = {}
        for written, value in layer.items():
            if value is None:
                continue
            head, dot, option = str(written).strip().partition(".")
            key = head.lower().replace("-", "_").replace(" ", "_")
            if key not in model.model_fields:
                hint = suggestion(_short(key), model.model_fields)
                raise FlareError(f"Unknown setting '{_short(head)}'. {hint}")
            _check_limits(value, key)
            if (other := spellings.setdefault(key + dot + option, written)) != written:
                raise FlareError(f"'{other}' and '{written}' are one setting. Keep one of them.")
            if dot:
                value = {option: value}
            if isinstance(value, bool) and model.model_fields[key].annotation is not bool:
                raise FlareError(f"{key} cannot be {value}: it is not a yes-or-no setting.")
            if isinstance(value, dict) and isinstance(values.get(key), dict):
                value = values[key] | value
            values[key] = value
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        key = ".".join(map(str, first["loc"][:2]))
        raise FlareError(f"{key} cannot be {_short(repr(first['input']))}: {cause}.") from error
