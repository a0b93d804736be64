"""The server: the strategy, the journal, the gateway, enrolment and the status page."""

from typing import TYPE_CHECKING

from flare_common.lazy import lazy_names

if TYPE_CHECKING:
    from flare_server.flower.gateway_grid import GatewayGrid
    from flare_server.flower.strategy import FlareStrategy

__all__ = ["FlareStrategy", "GatewayGrid"]
__getattr__ = lazy_names(
    __name__, FlareStrategy="flower.strategy", GatewayGrid="flower.gateway_grid"
)
