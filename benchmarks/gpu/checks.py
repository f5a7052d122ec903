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
    """The arguments of Python, which runs in the project's folder. `{device}` stands for the device."""
    seconds: int
    """Its time limit. All checks also share one, so the last gets what the others have left."""


def _test_files() -> str:
    """The files that have CUDA tests. Others may import packages that the machine lacks."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    marked = [path for path in files if re.search(r"mark\.cuda|\baccelerator\b", path.read_text("utf-8"))]
    return " ".join(path.relative_to(ROOT).as_posix() for path in marked)


_PYTEST = "-m pytest -q --tb=short --show-capture=no -p no:cacheprovider --continue-on-collection-errors"

CHECKS = [
    Check("resume", "-m benchmarks.gpu.resume {device}", 90),
    Check("memory", "-m benchmarks.gpu.memory {device}", 60),
    Check("one-card", "-m tests.plugins.shard.one_card {device}", 120),
    Check("ranks", "-m benchmarks.gpu.ranks {device}", 120),
    Check("text", "-m benchmarks.gpu.text {device}", 60),
    Check("attention", "-m benchmarks.gpu.attention {device}", 120),
    Check("read", "-m benchmarks.gpu.read {device}", 90),
    Check("precision", "-m benchmarks precision --device {device}", 150),
    Check("transformers", "-m benchmarks.paragraphs {device}", 150),
    Check("tests", f"{_PYTEST} -m cuda {_test_files()}", 400),
]
