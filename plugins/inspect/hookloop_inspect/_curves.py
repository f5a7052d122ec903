"""Reading a run's `metrics.jsonl` as curves."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hookloop import EngineError


@dataclass
class Curve:
    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass
class Curves:
    """One run's numbers, by their keys."""

    training: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    evaluation: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    skipped: dict[str, "array[float]"] = field(default_factory=lambda: defaultdict(lambda: array("d")))
    """The steps of skipped updates, by the key of their loss."""
    unreadable: int = 0
    """Lines that were left out, not counting a last one that is still being written."""


def read(run_dir: Path) -> Curves:
    path = run_dir / "metrics.jsonl"
    curves = Curves()
    try:
        with path.open("rb") as lines:
            for line in lines:
                try:
                    _add(curves, json.loads(line))
                except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                    curves.unreadable += line.endswith(b"\n") and not line.isspace()
    except FileNotFoundError:
        inside = sorted(each.parent for each in run_dir.glob("*/metrics.jsonl"))
        hint = f"; did you mean {inside[-1]}?" if inside else ""
        raise EngineError(f"{run_dir} is not a run directory: it has no metrics.jsonl{hint}") from None
    except OSError as error:
        raise EngineError(f"cannot read {path}: {error.strerror}") from None
    return curves


def _add(curves: Curves, record: Any) -> None:
    if record["kind"] not in ("step", "eval"):
        return
    step = float(record.pop("step"))
    if reason := record.get("skipped"):  # its loss and its norm are those of a batch that taught nothing
        turns = [key.removesuffix("/loss") for key in record if key.endswith("/loss")]
        for prefix in [f"{turn}/" for turn in turns if f" in turn {turn!r}" in str(reason)] or [""]:
            curves.skipped[f"{prefix}loss"].append(step)
            record.pop(f"{prefix}loss", None)
            record.pop(f"{prefix}grad_norm", None)
    group = curves.training if record["kind"] == "step" else curves.evaluation
    for key, value in record.items():
        if type(value) in (int, float) and key != "epoch" and math.isfinite(value):
            group[key].steps.append(step)
            group[key].values.append(value)


def labels(run_dirs: Sequence[Path]) -> list[str]:
    """As much of the end of each path as tells it from the others."""
    paths = [each.resolve().parts for each in run_dirs]
    depth = next(
        n for n in range(1, max(map(len, paths)) + 1) if len({p[-n:] for p in paths}) == len(set(paths))
    )
    return [str(Path(*parts[-depth:])) for parts in paths]
