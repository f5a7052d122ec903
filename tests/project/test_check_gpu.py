"""The runner of `make check-gpu`. `make check-gpu DEVICE=cpu` proves the checks themselves."""

import subprocess
import sys

import pytest

from benchmarks.gpu import __main__ as runner
from benchmarks.gpu.checks import SKIPPED, Check

pytestmark = pytest.mark.slow


def test_it_goes_on_after_a_failure_and_a_hang(tmp_path, monkeypatch):
    checks = [
        Check("fails", "-c 1/0", 30),
        Check("hangs", "-c __import__('time').sleep(60)", 1),
        Check("skips", f"-c exit({SKIPPED})", 30),
        Check("passes", "-c print('on','{device}')", 30),
    ]
    monkeypatch.setattr(runner, "CHECKS", checks)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", ["", "--device=cpu", f"--out={tmp_path}/report.md"])
    assert runner.main() == 1
    report = (tmp_path / "report.md").read_text()
    rows = [line.split(" | ")[:2] for line in report.splitlines() if line.startswith("| ")][1:]
    assert [verdict for _, verdict in rows] == ["passed", "FAILED", "TIMED OUT", "skipped", "passed"]
    assert all(words in report for words in ("ZeroDivisionError", "on cpu", "torch 2."))


def test_the_working_tree_counts_as_installed(tmp_path):
    code = (
        "from importlib import metadata, util;"
        "print(util.find_spec('hookloop_amp').origin, metadata.entry_points(group='hookloop'))"
    )
    without_site_packages = [sys.executable, "-S", "-c", code]
    output = subprocess.check_output(without_site_packages, env=runner.from_the_source(tmp_path), text=True)
    assert str(runner.ROOT / "plugins/amp") in output and "hookloop_amp:Amp" in output
