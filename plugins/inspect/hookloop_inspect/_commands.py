"""The commands `engine verify` and `engine plot`."""

import shlex
import shutil
import signal
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import click

from hookloop import EngineError
from hookloop.cli import Job, job_options

from . import _curves
from ._finding import Finding, Verdict

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {Verdict.OK: "green", Verdict.FAULT: "red", Verdict.UNCHECKED: "yellow"}


@click.command()
@job_options
@click.option(
    "--updates",
    type=click.IntRange(2, 1_000_000),
    default=6,
    show_default=True,
    metavar="N",
    help="Updates in each trial run.",
)
def verify(job: Job, updates: int) -> None:
    """Check in a few updates that a recipe trains as it should.

    Are two runs equal? Is a resumed run equal to a whole one? Does every parameter get a gradient?
    Does a batch split in two give the same gradient? How far is low precision from float32?
    Nothing lasting is written, and the exit status is 1 on a fault.
    """
    from ._verify import findings  # noqa: PLC0415 (`engine --help` imports this module)

    # Leaving by an exception removes the trials' checkpoints, which may be large.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, before))
    verdicts = []
    for question, finding in findings(job, updates):
        _show(question, finding)
        verdicts.append(finding.verdict)
    faults, unchecked = verdicts.count(Verdict.FAULT), verdicts.count(Verdict.UNCHECKED)
    click.echo(
        f"{faults or 'No'} fault{'s' * (faults != 1)}" + f"; {unchecked} not checked" * bool(unchecked) + "."
    )
    if faults:
        click.get_current_context().exit(1)


def _show(question: str, finding: Finding) -> None:
    click.echo(
        f"{click.style(f'{finding.verdict.value:<9}', _COLOURS.get(finding.verdict), bold=True)} {question}"
    )
    for line in finding.lines:
        line = "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)  # it holds names
        # A log keeps each statement on one line, where it can be searched for.
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else len(line) + 10
        indent = " " * 10
        click.echo(textwrap.fill(line, max(width, 30), initial_indent=indent, subsequent_indent=indent))


@click.command()
@click.argument(
    "run_dirs",
    metavar="RUN_DIR...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="curves.png",
    show_default=True,
    help="The picture: .png, .svg or .pdf.",
)
@click.option(
    "--metric", "metrics", multiple=True, metavar="KEY", help="Add a panel, such as dev/error. Repeatable."
)
def plot(run_dirs: tuple[Path, ...], out: Path, metrics: tuple[str, ...]) -> None:
    """Draw the losses, learning rate and gradient norm of one or more runs."""
    if out.suffix.lower() not in _FORMATS:
        raise click.BadParameter(f"{out} must end in one of {', '.join(_FORMATS)}", param_hint="--out")
    if find_spec("matplotlib") is None:
        command = f"{shlex.quote(sys.executable)} -m pip install matplotlib"
        raise EngineError(f"engine plot needs matplotlib; install it with: {command}")
    runs = dict(zip(_curves.labels(run_dirs), map(_curves.read, run_dirs), strict=True))
    for name, run in runs.items():
        if run.unreadable:
            click.echo(
                f"warning: {name}: left out {run.unreadable} unreadable lines of metrics.jsonl", err=True
            )
        if not run.training and not run.evaluation and len(runs) > 1:
            click.echo(f"warning: {name}: no step has been written yet", err=True)
    from ._figure import save  # noqa: PLC0415 (matplotlib is optional)

    save(runs, metrics, out)
    click.echo(click.format_filename(out))
