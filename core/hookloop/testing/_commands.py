"""`engine check` and `engine new-plugin`. `--help` imports this module, so it does not import torch."""

import contextlib
import io
import logging
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from .._base.errors import suggest
from .._plugins import registry
from ..cli._console import BadSetting
from ..cli._options import REQUIRED, Text, options_of, typed
from . import _scaffold


@click.command()
@click.argument("plugin")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Set an option. Repeatable.")
@click.option("--observer", is_flag=True, help="Also check that it changes no result.")
@click.option("--ranks", is_flag=True, help="Also check, in two processes, that two ranks stay equal.")
@click.option("--beside", multiple=True, metavar="NAME", help="Have another plugin in every run. Repeatable.")
@click.option("--skip", multiple=True, metavar="CHECK", help="Leave a check out. Repeatable.")
def check(
    plugin: str,
    assignments: Sequence[str],
    observer: bool,
    ranks: bool,
    beside: Sequence[str],
    skip: Sequence[str],
) -> None:
    """Check that an installed plugin keeps the engine's promises.

    It trains a tiny CPU model with PLUGIN in many ways, and exits with 1 if a check fails.
    A KEY is an option of PLUGIN, or NAME.OPTION for any of the plugins.
    """
    given: dict[str, dict[str, str]] = {name: {} for name in (plugin, *beside)}
    installed = registry.installed()
    for name in given:
        if name not in installed:
            raise BadSetting(f"unknown plugin {name!r}{suggest(name, installed)}")
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        owner, _, option = key.rpartition(".")
        if not option or not equals:
            raise BadSetting(f"--set takes KEY=VALUE, not {assignment!r}")
        if (owner or plugin) not in given:
            raise BadSetting(f"{key} is set, but {owner!r} is neither checked nor given with --beside")
        given[owner or plugin][option] = value
    make, *others = [_configured(name, settings) for name, settings in given.items()]

    from ._results import NAMES, run_checks  # noqa: PLC0415 (it imports torch)

    for name in skip:
        if name not in NAMES:
            raise BadSetting(f"unknown check {name!r}{suggest(name, NAMES)}")
    counts: Counter[str] = Counter()
    with _quiet() as echo:
        for result in run_checks(make, observer=observer, ranks=ranks, beside=others, skip=skip):
            counts[result.status] += 1
            color = {"ok": "green", "FAILED": "red"}.get(result.status, "yellow")
            echo(click.style(result.status, fg=color) + str(result).removeprefix(result.status))
    rest = "".join(f", {counts[status]} {status}" for status in ("warning", "not run") if counts[status])
    click.echo(f"\n{plugin}: {counts['ok']} ok, {counts['FAILED']} failed{rest}")
    sys.exit(1 if counts["FAILED"] else 0)


def _configured(name: str, settings: dict[str, str]) -> Callable[[], Any]:
    from ._trial import installed  # noqa: PLC0415 (it imports torch)

    kind = registry.load(name)
    options, values = options_of(kind), {}
    for key, text in settings.items():
        if (option := options.get(key, options.get("**"))) is None:
            raise BadSetting(f"unknown option {key!r} for plugin {name}{suggest(key, options)}")
        values[key] = typed(f"{name}.{key}", Text(text), option)
    for key, option in options.items():
        if option.default is REQUIRED and key not in values:
            raise BadSetting(f"plugin {name} needs a value for {key!r}: --set {name}.{key}=VALUE")
    if values:
        try:
            kind(**values)
        except (TypeError, ValueError) as error:
            raise BadSetting(f"plugin {name}: {error}") from None
    return partial(installed, name, **values)


@contextlib.contextmanager
def _quiet() -> Iterator[Callable[[str], None]]:
    """Silence the dozens of runs, which would bury the report. Gives a function that still prints."""
    stdout, disabled = sys.stdout, logging.root.manager.disable
    logging.disable()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield partial(click.echo, file=stdout)
    finally:
        logging.disable(disabled)


@click.command("new-plugin")
@click.argument("name")
def new_plugin(name: str) -> None:
    """Write a working, installable plugin into hookloop-NAME/."""
    name, folder = _scaffold.write(name)
    # Another environment's pip would look for hookloop on the index, and leave this one without the plugin.
    pip, engine = (
        command if Path(shutil.which(command) or "").parent == Path(sys.executable).parent else fallback
        for command, fallback in [("pip", _module("pip")), ("engine", _module("hookloop"))]
    )
    click.echo(
        f"Wrote {folder}/. Install it and run it:\n\n"
        f"    {pip} install -e ./{folder}\n"
        f"    {engine} run --plugin {name}\n\n"
        f"After each change to it:\n\n    {engine} check {name}"
    )


def _module(name: str) -> str:
    return shlex.join([sys.executable, "-m", name])
