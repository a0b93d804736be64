"""Settings from flags and TOML files, with errors that name the key."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from flare_common.errors import FlareError, suggestion

MAX_FILE_BYTES = 1_000_000


class Frozen(BaseModel):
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
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FlareError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise FlareError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FlareError(
            f'{path} is not valid TOML: {error}. Lines look like steps = 8 or uplink = "4kB".'
        ) from error


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `--set KEY=VALUE` flags. A value is a TOML value, or else text."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise FlareError(f"--set {assignment} has no value. Write --set KEY=VALUE.")
        text = text.strip()
        try:
            toml = text.lower() if text.lower() in ("true", "false") else text
            values[key] = tomllib.loads(f"value = {toml}")["value"]
        except tomllib.TOMLDecodeError:
            values[key] = text
    return values


def combine(model: type[Model], *layers: Mapping[str, Any]) -> Model:
    """Build `model` from layers of values, of which later ones win. `None` means not given."""
    values: dict[str, Any] = {}
    for layer in layers:
        spellings: dict[str, str] = {}
        for written, value in layer.items():
            if value is None:
                continue
            head, dot, option = written.strip().partition(".")
            key = head.lower().replace("-", "_").replace(" ", "_")
            if key not in model.model_fields:
                raise FlareError(f"Unknown setting '{head}'. {suggestion(key, model.model_fields)}")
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
        raise FlareError(f"{key} cannot be {first['input']!r}: {cause}.") from error
