"""The demo, the simulator and the paper's experiments."""

from typing import TYPE_CHECKING

from flare_common.lazy import lazy_names

if TYPE_CHECKING:
    from flare_lab.api import simulate
    from flare_lab.result import Result

__all__ = ["Result", "simulate"]
__getattr__ = lazy_names(__name__, simulate="api", Result="result")
