"""Turning any value into one that strict JSON can hold. This module imports no torch."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Set
from pathlib import PurePath
from typing import Any


def jsonable(value: Any, *, setting: bool = False) -> Any:
    """`value` as None, booleans, numbers, strings, lists and dicts.

    JSON has no NaN or infinity, so they become None, and an unknown object becomes its `str`. In a `setting`
    they become "inf" and the object's name, which are the same in every run. A complex number is a pair.
    """
    if hasattr(value, "tolist") and not (setting and getattr(value, "ndim", None) != 0):
        value = value.tolist()
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value) if setting else None
    if isinstance(value, Mapping):
        return {str(key): jsonable(item, setting=setting) for key, item in value.items()}
    if isinstance(value, list | tuple | Set):
        items = sorted(value, key=str) if isinstance(value, Set) else value
        return [jsonable(item, setting=setting) for item in items]
    if isinstance(value, complex):
        return jsonable([value.real, value.imag], setting=setting)
    if not setting:
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
    if isinstance(value, PurePath):
        return str(value)
    if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
