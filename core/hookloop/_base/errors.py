"""The engine's one exception, and the wording that its messages share."""

import difflib
from collections.abc import Iterable


class EngineError(Exception):
    """Something that the engine refuses. The message names the cause."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all of them."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"; did you mean {nearest[0]!r}?"
    return f"; choose from {', '.join(choices)}" if choices else "; there are none"


def require_int(
    name: str, value: object, least: int, *, optional: bool = False, bounded: bool = True
) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise EngineError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if bounded and value.__index__() >= 2**63:
        raise EngineError(f"{name} is too large; the limit for a whole number is 2**63 - 1")
