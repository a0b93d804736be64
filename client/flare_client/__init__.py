"""The device: local training, the residual and its store, and the connection."""

from typing import TYPE_CHECKING

from flare_common.lazy import lazy_names

if TYPE_CHECKING:
    from flare_client.flower.app_learner import flare_mod
    from flare_client.flower.pull import pull

__all__ = ["flare_mod", "pull"]
__getattr__ = lazy_names(__name__, flare_mod="flower.app_learner", pull="flower.pull")
