"""The device: local training, the residual and its store, and the connection."""

from typing import TYPE_CHECKING

from flare_common.lazy import lazy_names

if TYPE_CHECKING:
    from flare_client.guiding import pull
    from flare_client.mod import flare_mod

__all__ = ["flare_mod", "pull"]
__getattr__ = lazy_names(__name__, flare_mod="mod", pull="guiding")
