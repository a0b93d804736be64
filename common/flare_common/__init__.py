"""What both ends agree on: the task, the settings, the weight layout and the codec."""

from typing import TYPE_CHECKING

from flare_common.lazy import lazy_names
from flare_common.site import Site

if TYPE_CHECKING:
    from flare_common.task import Task

__all__ = ["Site", "Task"]
__getattr__ = lazy_names(__name__, Task="task")
