"""The `task.*` options of the built-in tasks."""

from typing import Any

from pydantic import BeforeValidator, Field

from flare_common import Site
from flare_common.console.config import Frozen, Model, combine
from flare_common.errors import FlareError, suggestion


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


ANY_CASE = BeforeValidator(_lower_case)


class Options(Frozen):
    """What every built-in task takes. docs/reference/built-in-tasks.md describes each."""

    examples: int | None = Field(None, ge=1)
    test_examples: int | None = Field(None, ge=1)
    split_seed: int = Field(0, ge=0, lt=2**32)
    width: float = Field(1.0, gt=0, le=4)

    def scaled(self, units: int) -> int:
        """The size of a hidden layer that has `units` at full width."""
        return max(1, round(units * self.width))


class PaperOptions(Options):
    """What the paper's tasks take besides."""

    momentum: float = Field(0.99, ge=0, lt=1)


def read_options(model: type[Model], site: Site) -> Model:
    for written in site.options:
        key = written.strip().lower().replace("-", "_")
        if key not in model.model_fields:
            hint = suggestion(key, model.model_fields)
            raise FlareError(f"This task has no option 'task.{written}'. {hint}")
    try:
        return combine(model, site.options)
    except FlareError as error:
        raise FlareError(f"The task's option {error}") from error
