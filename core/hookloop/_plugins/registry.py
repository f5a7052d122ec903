"""Finding installed plugins. Only those asked for are imported, and torch is not."""

from importlib import metadata
from typing import Any

from .._base.errors import EngineError, suggest


def installed(group: str = "hookloop") -> dict[str, list[metadata.EntryPoint]]:
    """Each name with its distinct targets. Two distributions may name the same one."""
    found: dict[str, dict[str, metadata.EntryPoint]] = {}
    for point in metadata.entry_points(group=group):
        found.setdefault(point.name, {}).setdefault(f"{point.module}:{point.attr}", point)
    return {name: list(found[name].values()) for name in sorted(found)}


def load(name: str, group: str = "hookloop") -> Any:
    """What the entry point names: for a plugin, its class."""
    points = installed(group)
    if name not in points:
        raise EngineError(f"unknown plugin {name!r}{suggest(name, points)}")
    point, *others = points[name]
    if others:
        targets = " and ".join(sorted(_origin(each) for each in points[name]))
        raise EngineError(f"plugin {name!r} is installed as both {targets}; uninstall one")
    try:
        return point.load()
    except Exception as error:
        raise EngineError(
            f"plugin {name!r}, {_origin(point)}, failed to import: {type(error).__name__}: {error}"
        ) from error


def _origin(point: metadata.EntryPoint) -> str:
    return f"{point.value} from {point.dist.name}" if point.dist else point.value
