"""What a Flower app's server tells its devices, beside the model."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

FLOWER_MESSAGE = b"\0flwr1"
"""Begins a frame that holds one of Flower's own messages. No protobuf message begins with 0."""


@dataclass(frozen=True)
class AppTerms:
    run_config: dict[str, Any] = field(default_factory=dict)
    train_config: dict[str, Any] = field(default_factory=dict)
    evaluate_config: dict[str, Any] = field(default_factory=dict)
    arrayrecord_key: str = "arrays"
    configrecord_key: str = "config"
    weighted_by_key: str = "num-examples"

    def write(self) -> str:
        """One line of JSON."""
        return json.dumps(
            asdict(self), separators=(",", ":"), default=lambda data: {"$bytes": data.hex()}
        )

    @classmethod
    def read(cls, text: str | bytes) -> Self:
        return cls(**json.loads(text, object_hook=_with_bytes))


def _with_bytes(value: dict[str, Any]) -> Any:
    return bytes.fromhex(value["$bytes"]) if value.keys() == {"$bytes"} else value
