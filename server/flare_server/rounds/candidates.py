"""Who may be drawn for a round. It is kept in order, so a draw need not look at the whole fleet."""

from bisect import bisect_left, insort
from collections.abc import Callable, Collection

from flare_server.storage.roster import DeviceRecord

_MOST_MOVED_SINGLY = 1000

Place = tuple[str, int, DeviceRecord]


def place_of(device: DeviceRecord) -> Place:
    """By name first, so that a draw does not depend on who joined first."""
    return device.name, device.id, device


class Candidates:
    """The devices that `qualifies`. Whoever changes that for one, or its name, calls `recheck`."""

    def __init__(self, qualifies: Callable[[DeviceRecord], bool]) -> None:
        self._qualifies = qualifies
        self._changed: set[DeviceRecord] = set()
        self.recheck = self._changed.add
        self._places: dict[DeviceRecord, Place] = {}
        self._in_order: list[Place] = []

    def in_order(self) -> list[Place]:
        gone, come = [], []
        for device in self._changed:
            before, now = self._places.get(device), self._qualifies(device) and place_of(device)
            if before and before != now:
                gone.append(self._places.pop(device))
            if now and before != now:
                come.append(self._places.setdefault(device, now))
        self._changed.clear()
        self._move(gone, come)
        return self._in_order

    def _move(self, gone: Collection[Place], come: Collection[Place]) -> None:
        if len(gone) + len(come) > _MOST_MOVED_SINGLY:
            left = {*map(id, gone)}
            self._in_order = sorted([*(p for p in self._in_order if id(p) not in left), *come])
            return
        for place in gone:
            del self._in_order[bisect_left(self._in_order, place[:2])]
        for place in come:
            insort(self._in_order, place)
