"""What `make check-gpu` runs, in order. To add a check or a benchmark, add a line."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
SKIPPED = 77
"""The exit status of a check that this machine cannot make. Its output says why."""


@dataclass(frozen=True)
class Check:
    name: str
    arguments: str
    """For Python, in the project's folder. `{device}` stands for the device."""
    seconds: int
    """Its limit. All checks also share one, so the last gets what the others have left."""


def _test_files() -> str:
    """Only these are collected, since others import packages that the machine may lack."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    marked = [path for path in files if re.search(r"mark\.cuda|\baccelerator\b", path.read_text("utf-8"))]
    return " ".join(path.relative_to(ROOT).as_posix() for path in marked)


_PYTEST = "-m pytest -q --tb=short --show-capture=no -p no:cacheprovider --continue-on-collection-errors"

CHECKS = [
    Check("resume", "-m benchmarks.gpu.resume {device}", 90),
    Check("memory", "-m benchmarks.gpu.memory {device}", 60),
    Check("ranks", "-m benchmarks.gpu.ranks {device}", 120),
    Check("precision", "-m benchmarks precision --device {device}", 150),
    Check("microbatch", "-m benchmarks.paragraphs {device}", 60),
    Check("tests", f"{_PYTEST} -m cuda {_test_files()}", 400),
]
