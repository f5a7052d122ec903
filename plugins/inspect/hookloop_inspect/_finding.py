"""The answer to one of `verify`'s questions."""

import enum
from collections.abc import Sequence


class Verdict(enum.Enum):
    OK = "ok"
    EXPECTED = "expected"
    FAULT = "FAULT"
    UNCHECKED = "unchecked"


class Finding:
    def __init__(self, verdict: Verdict, *lines: str) -> None:
        self.verdict = verdict
        self.lines = [line for line in lines if line]


def listing(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{100 * share:.0f}%"
