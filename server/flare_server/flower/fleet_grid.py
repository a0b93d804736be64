"""The grid that a strategy's own methods are given."""

from collections.abc import Iterable
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from flare_common.errors import FlareError
from flare_server.flower.steering import Steering


class FleetGrid(Grid):
    """Its nodes are the run's devices, `flare-client` ones too. The rest is Flower's grid."""

    def __init__(self, steering: Steering, grid: Grid | None) -> None:
        self._steering = steering
        self._grid = grid

    def get_node_ids(self) -> list[int]:
        server = self._steering.server
        # A caller may be waiting for more nodes, so they must be let in meanwhile.
        server.send(server.coordinator.step(server.events(), go_on=False))
        return sorted(self._steering.present())

    @property
    def run(self) -> Any:
        return self._flowers().run

    def set_run(self, run: Any) -> None:
        self._flowers().set_run(run)

    def create_message(self, *arguments: Any, **keywords: Any) -> Message:
        return self._flowers().create_message(*arguments, **keywords)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._flowers().push_messages(messages)

    def pull_messages(self, *arguments: Any, **keywords: Any) -> Iterable[Message]:
        return self._flowers().pull_messages(*arguments, **keywords)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self._flowers().send_and_receive(messages, timeout=timeout)

    def _flowers(self) -> Grid:
        if self._grid is None:
            raise FlareError("Messages of your own need Flower's grid. Pass one to start().")
        return self._grid
