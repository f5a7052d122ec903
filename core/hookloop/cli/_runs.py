"""`engine runs`."""

from __future__ import annotations

import json
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ._console import BadSetting, logger, printable
from ._core import jsonable, run_files, suggest
from ._summary import Summary, summarize

_LONGEST_SETTING = 40


@click.command()
@click.argument("folders", nargs=-1, type=click.Path(path_type=Path, readable=False), metavar="[DIR]...")
@click.option(
    "--metric", metavar="NAME", help="Show the best of this, as in dev/wer.  [default: the monitor]"
)
@click.option(
    "--mode",
    type=click.Choice(["min", "max"]),
    help="Which value is the best.  [default: the run's own mode for its monitor, and otherwise min]",
)
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects, with all settings.")
def runs(folders: tuple[Path, ...], metric: str | None, mode: str | None, as_json: bool) -> None:
    """Compare runs: state, epoch, best score, and the settings that differ.

    DIR is a run directory, or a folder of them. The default is runs/.
    """
    found = []
    for folder in (each for given in folders or [Path("runs")] for each in _run_dirs(given.expanduser())):
        try:
            found.append(summarize(folder, metric, mode))
        except Exception as error:  # damage shows as any exception at all, and must not hide the other runs
            logger.warning("cannot read the run in %s: %s", folder, error)
    if not found:
        raise BadSetting("there is no run to list; give run directories, or a folder of them")
    if metric and metric not in (known := {name for each in found for name in each.metrics}):
        raise BadSetting(f"no run has the metric {metric!r}{suggest(metric, known)}")
    if as_json:
        rows = [{key: value for key, value in vars(each).items() if type(value) is not set} for each in found]
        text = json.dumps(jsonable(rows, setting=True), ensure_ascii=False)
    else:
        text = _table(found)
    click.echo(text.encode(errors="backslashreplace"))


def _run_dirs(folder: Path) -> Iterator[Path]:
    """The folder if it is a run, and otherwise the runs in it. Whatever else is there gets a warning."""
    inside = [] if _is_run(folder) or not os.access(folder, os.X_OK) else sorted(folder.glob("[!.]*/"))
    for each in inside if any(map(_is_run, inside)) else [folder]:
        if _is_run(each):
            yield each
        else:
            logger.warning(
                "%s %s", each, "is not a run directory" if os.path.exists(each) else "does not exist"
            )


def _is_run(folder: Path) -> bool:
    return os.access(folder, os.X_OK) and run_files.is_run(folder)


def _table(found: list[Summary]) -> str:
    metrics = {each.metric for each in found}
    keys = _differing(found)
    has_skips = any(each.skipped for each in found)
    title = "best" if len(metrics) > 1 else f"best {found[0].metric}"
    rows = [["run", "state", "epoch", *["skipped"] * has_skips, title, *keys]]
    for each in found:
        best = "-" if each.best is None else f"{each.best:.5g}"
        best = f"{each.metric} {best}" if len(metrics) > 1 else best
        best += f" (epoch {each.best_epoch})" if each.best_epoch else ""
        state = f"{each.state} (killed)" if each.reason == "killed" else each.state
        settings = [_cell(each, key) for key in keys]
        rows.append(
            [each.run_dir, state, str(each.epoch or "-"), *[str(each.skipped)] * has_skips, best, *settings]
        )
    rows = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in rows
    )


def _differing(found: list[Summary]) -> list[str]:
    """The settings that differ. A default that only comes or goes with its plugin or recipe is left out."""
    keys = []
    for key in sorted({key for each in found for key in each.settings}):
        values = [each.settings[key] for each in found if key in each.settings]
        partly_given = len(values) < len(found) and any(key in each.given for each in found)
        if partly_given or any(value != values[0] and repr(value) != repr(values[0]) for value in values):
            keys.append(key)
    return keys


def _cell(summary: Summary, key: str) -> str:
    text = _shown(summary.settings[key]) if key in summary.settings else "-"
    # The end of a path tells more than its beginning.
    return text if len(text) <= _LONGEST_SETTING else f"...{text[3 - _LONGEST_SETTING :]}"


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple) and value:
        return ",".join(map(_shown, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _width(text: str) -> int:
    """The number of columns that `text` takes in a terminal."""
    letters = [letter for letter in text if not unicodedata.combining(letter)]
    return len(letters) + sum(unicodedata.east_asian_width(letter) in "WF" for letter in letters)
