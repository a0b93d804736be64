"""A task's `model()` may return layers that it keeps, and yet each call must give its own model."""

import inspect
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial

from torch import nn

from flare_common.learning.randomness import rewound
from flare_common.site import Site


class Unshared:
    """A `model()` whose results are copies if they would share a part, frozen ones included.

    Two calls tell that for certain, which takes the memory of two models.
    """

    def __init__(self, make: Callable[[Site], nn.Module]) -> None:
        self._make = make
        self._shares: bool | None = None

    def __call__(self, site: Site) -> nn.Module:
        if self._shares is None:
            with rewound():  # The second call may draw a layer of the same model anew.
                trial = self._make(site)
        model = self._make(site)
        if self._shares is None and isinstance(model, nn.Module):
            self._shares = share_parts(model, trial)
        return deepcopy(model) if self._shares else model


def unshared(make: Callable[[Site], nn.Module]) -> Unshared:
    return make if isinstance(make, Unshared) else Unshared(make)


def share_parts(one: nn.Module, other: nn.Module) -> bool:
    return not {*one.modules(), *one.parameters()}.isdisjoint(
        {*other.modules(), *other.parameters()}
    )


def may_keep_parts(make: Callable[[Site], nn.Module]) -> bool:
    """Whether it names a layer or a cache, if only through helpers and containers."""
    waiting: list[object] = [make]
    seen: set[int] = set()
    while waiting:
        if _is_a_part(value := waiting.pop()) or hasattr(type(value), "cache_info"):
            return True
        if id(value) not in seen:
            seen.add(id(value))
            waiting += _held_by(value)
    return False


def _is_a_part(value: object) -> bool:
    return issubclass(type(value), nn.Module | nn.Parameter)


def _held_by(value: object) -> Iterable[object]:
    if inspect.isfunction(value):
        outside = inspect.getclosurevars(value)
        own = [
            named
            for named in outside.globals.values()
            if not inspect.isfunction(named) or named.__globals__ is value.__globals__
        ]
        return *own, *outside.nonlocals.values(), value.__defaults__, value.__kwdefaults__
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    # No deeper into an object or an imported file, from which all of Python can be reached.
    return filter(_is_a_part, getattr(value, "__dict__", {}).values())
