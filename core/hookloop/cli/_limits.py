"""The limits on a setting's value, which lie far above real use."""

from __future__ import annotations

from typing import Any

from ._console import BadSetting

_DEEPEST = 50
TOO_DEEP = f"is nested too deeply; the limit is {_DEEPEST} levels"


def require_within_limits(name: str, value: Any, *, numbers: bool = True) -> None:
    level = [value]
    for _ in range(_DEEPEST + 1):
        if numbers and any(isinstance(each, int) and abs(each) >= 2**63 for each in level):
            raise BadSetting(f"{name} is too large; the limit for a whole number is 2**63 - 1")
        level = [inner for each in level for inner in _inside(each)]
    if level:
        raise BadSetting(f"{name} {TOO_DEEP}")


def _inside(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple | set | frozenset) else []


def brief(value: Any) -> str:
    """A value for a message of one line."""
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:70]}...{text[-20:]}"
