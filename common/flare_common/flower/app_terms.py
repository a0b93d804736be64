"""What a Flower app's server tells its devices, beside the model."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

FLOWER_MESSAGE = b"\0flwr1"
"""Begins a frame that holds one of Flower's own messages. No protobuf message begins with 0."""


@dataclass(frozen=True)
class AppTerms:
    """The configs that FedAvg would send, and the keys under which the app looks for things."""

    run_config: dict[str, Any] = field(default_factory=dict)
    train_config: dict[str, Any] = field(default_factory=dict)
    evaluate_config: dict[str, Any] = field(default_factory=dict)
    arrayrecord_key: str = "arrays"
    configrecord_key: str = "config"
    weighted_by_key: str = "num-examples"

    def write(self) -> str:
        """One line of JSON."""
        return write_config(asdict(self))

    @classmethod
    def read(cls, text: str | bytes) -> Self:
        return cls(**read_config(text))


def write_config(config: dict[str, Any]) -> str:
    return json.dumps(config, separators=(",", ":"), default=lambda data: {"$bytes": data.hex()})


def read_config(text: str | bytes) -> dict[str, Any]:
    return dict(json.loads(text, object_hook=_with_bytes))


def _with_bytes(value: dict[str, Any]) -> Any:
    return bytes.fromhex(value["$bytes"]) if value.keys() == {"$bytes"} else value
