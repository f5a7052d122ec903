"""Runs each check in a process of its own, and writes the report. It needs only the standard library."""

import argparse
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from .checks import CHECKS, ROOT, SKIPPED, Check

SECONDS = 540
PACKAGES = ROOT / "build/check-gpu/packages"
NEEDED = ("torch", "numpy", "click", "pluggy", "rich", "tomli_w", "pytest", "pytest_timeout")


def main() -> int:
    parser = argparse.ArgumentParser("make check-gpu", description=__doc__)
    names = [check.name for check in CHECKS]
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the checks to run")
    parser.add_argument("--out", type=Path, default=ROOT / "build/check-gpu/report.md", help="the report")
    options = parser.parse_args()
    sys.path.append(str(PACKAGES))
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        parser.error(
            f"{sys.executable} lacks {', '.join(missing)}. Name another with PYTHON=. For all but torch and "
            "numpy, run `make check-gpu-packages` where there is an index, and bring build/ along"
        )
    options.out.parent.mkdir(parents=True, exist_ok=True)
    end = time.monotonic() + SECONDS
    checks = [Check("versions", "-m benchmarks.gpu.versions {device}", 60)]
    checks += [check for check in CHECKS if check.name in options.only]
    table, sections, verdicts = ["| Check | Verdict | Seconds |", "|---|---|---|"], [], []
    with tempfile.TemporaryDirectory() as folder:
        environment = from_the_source(Path(folder))
        for check in checks:
            start = time.monotonic()
            verdict, output = run(check, options.device, environment, min(check.seconds, end - start))
            verdicts.append(verdict)
            table.append(f"| {check.name} | {verdict} | {time.monotonic() - start:.0f} |")
            sections.append(f"## {check.name}\n\n````text\n{output.strip()}\n````\n")
            # After each check, so that a job that is killed leaves what it had.
            report = [f"# hookloop on {options.device}", "", *table, "", *sections]
            options.out.write_text("\n".join(report), "utf-8")
            print(f"{check.name}: {verdict}", flush=True)
    print(f"The report is {options.out}")
    return not {"passed", "skipped"}.issuperset(verdicts)


def from_the_source(folder: Path) -> dict[str, str]:
    """An environment in which the working tree counts as installed. Building it would need an index."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project = settings["project"]
    (info := folder / f"hookloop-{project['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: hookloop\nVersion: {project['version']}\n")
    lines = []
    for group, points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    sources = [
        ROOT / each for each in settings["tool"]["hatch"]["build"]["targets"]["wheel"]["dev-mode-dirs"]
    ]
    paths = [folder, ROOT, *sources, PACKAGES, *filter(None, [os.getenv("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    return {"OMP_NUM_THREADS": "1"} | os.environ | variables


def run(check: Check, device: str, environment: dict[str, str], seconds: float) -> tuple[str, str]:
    """Run one check, and return its verdict and its output."""
    if seconds <= 0:
        return "no time left", f'Run it alone: make check-gpu ARGS="--only {check.name}"'
    command = [sys.executable, *[word.replace("{device}", device) for word in check.arguments.split()]]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            verdict = {0: "passed", SKIPPED: "skipped"}.get(process.wait(seconds), "FAILED")
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            end_group(process)
        log.seek(0)
        output = log.read()
    all_skipped = re.search(r"^\d+ skipped.* in [\d.]+s", output, re.MULTILINE)  # pytest calls that a success
    return "skipped" if verdict == "passed" and all_skipped else verdict, output


def end_group(process: subprocess.Popen[bytes]) -> None:
    """End a check's processes. SIGINT comes first, so that pytest prints and torchrun ends its workers."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


if __name__ == "__main__":
    sys.exit(main())
