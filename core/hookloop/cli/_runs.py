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
from ._summary import Summary, is_run, summarize

_LONGEST_SETTING = 40


@click.command()
@click.argument("folders", nargs=-1, type=click.Path(path_type=Path, readable=False), metavar="[DIR]...")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects, with all settings.")
def runs(folders: tuple[Path, ...], as_json: bool) -> None:
    """Compare runs: state, epoch, best score, and the settings that differ.

    DIR is a run directory, or a folder of them. The default is runs/.
    """
    found = [each for folder in folders or [Path("runs")] for each in _summaries(folder.expanduser())]
    if not found:
        raise BadSetting("there is no run to list; give run directories, or a folder of them")
    if as_json:
        rows = [{key: value for key, value in vars(each).items() if key != "given"} for each in found]
        # JSON has no infinity, which a setting may be.
        text = json.dumps(json.loads(json.dumps(rows, default=str), parse_constant=str), ensure_ascii=False)
    else:
        text = _table(found)
    click.echo(text.encode(errors="backslashreplace"))


def _summaries(folder: Path, *, look_inside: bool = True) -> Iterator[Summary]:
    try:
        if is_run(folder):
            yield summarize(folder)
        elif look_inside and any(map(_may_be_run, inside := sorted(folder.glob("[!.]*/")))):
            for each in inside:
                yield from _summaries(each, look_inside=False)
        else:
            logger.warning("%s %s", folder, "is not a run directory" if folder.exists() else "does not exist")
    except (OSError, BadSetting, LookupError, TypeError) as error:  # one damaged run must not hide the rest
        logger.warning("cannot read the run in %s: %s", folder, error)


def _may_be_run(folder: Path) -> bool:
    return os.access(folder, os.X_OK) and is_run(folder)


def _table(found: list[Summary]) -> str:
    metrics = {each.metric for each in found}
    keys = _differing(found)
    rows = [["run", "state", "epoch", "best" if len(metrics) > 1 else f"best {found[0].metric}", *keys]]
    for each in found:
        best = "-" if each.best is None else f"{each.best:.5g}"
        best = f"{each.metric} {best}" if len(metrics) > 1 else best
        best += f" (epoch {each.best_epoch})" if each.best_epoch else ""
        state = f"{each.state} (killed)" if each.reason == "killed" else each.state
        rows.append([each.run_dir, state, str(each.epoch or "-"), best, *(_cell(each, key) for key in keys)])
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in rows
    )


def _differing(found: list[Summary]) -> list[str]:
    """A default that only comes or goes with its plugin or its recipe is no difference of its own."""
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
    """In a terminal's columns."""
    letters = [letter for letter in text if not unicodedata.combining(letter)]
    return len(letters) + sum(unicodedata.east_asian_width(letter) in "WF" for letter in letters)
