"""Finding installed plugins. Only those asked for are imported, and torch is not."""

import functools
import random
from collections.abc import Iterable
from importlib import metadata
from typing import Any

from .._base.errors import EngineError, suggest


def installed(group: str = "hookloop") -> dict[str, list[metadata.EntryPoint]]:
    """The group's entry points by name. Those that have the same target count once."""
    found: dict[str, dict[str, metadata.EntryPoint]] = {}
    for point in metadata.entry_points(group=group):
        found.setdefault(point.name, {}).setdefault(f"{point.module}:{point.attr}", point)
    return {name: list(found[name].values()) for name in sorted(found)}


def for_modules(modules: Iterable[object]) -> dict[str, str]:
    """The plugins that are on by themselves for a model's modules, each with the package that brings it.

    Such a plugin has a second entry point, in the group `hookloop.models` and named after that package.
    """
    packages = {
        base.__module__.partition(".")[0] for kind in set(map(type, modules)) for base in kind.__mro__
    }
    return {name: package for package, name in _model_plugins() if package in packages}


@functools.cache
def _model_plugins() -> list[tuple[str, str]]:
    names = {point.value: name for name, points in installed().items() for point in points}
    points = [point for each in installed("hookloop.models").values() for point in each]
    return [(point.name, names[point.value]) for point in points if point.value in names]


def load(name: str, group: str = "hookloop") -> Any:
    """Import the target of an entry point, which for a plugin is its class."""
    points = installed(group)
    if name not in points:
        raise EngineError(f"unknown plugin {name!r}{suggest(name, points)}")
    point, *others = points[name]
    if others:
        targets = " and ".join(sorted(_origin(each) for each in points[name]))
        raise EngineError(f"plugin {name!r} is installed as both {targets}; uninstall one")
    state = random.getstate()  # importing a library may draw a random number, as rich does
    try:
        return point.load()
    except Exception as error:
        raise EngineError(
            f"plugin {name!r}, {_origin(point)}, failed to import: {type(error).__name__}: {error}"
        ) from error
    finally:
        random.setstate(state)


def require_name(plugin: Any, name: str) -> Any:
    """The plugin that the entry point `name` has given, which has to have that name."""
    if getattr(plugin, "name", name) != name:
        raise EngineError(f"the entry point {name!r} gives a plugin named {plugin.name!r}; they must agree")
    return plugin


def _origin(point: metadata.EntryPoint) -> str:
    return f"{point.value} from {point.dist.name}" if point.dist else point.value
