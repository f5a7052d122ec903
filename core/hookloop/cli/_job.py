"""The flags that the commands share, and laying them over a config. This module imports no torch."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from . import _config, _source
from ._config import Config
from ._console import BadSetting, logger, secrets
from ._core import registry, suggest
from ._limits import brief
from ._options import Text

if TYPE_CHECKING:
    from .. import Recipe

Command = Callable[..., Any]

_FLAGS = (
    click.option("--plugin", "plugins", multiple=True, metavar="NAME", help="Turn a plugin on. Repeatable."),
    click.option(
        "--no-plugin",
        "no_plugins",
        multiple=True,
        metavar="NAME",
        help="Turn a plugin off, and drop its saved state. Repeatable.",
    ),
    click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="KEY=VALUE",
        help="Set an option of the recipe (lr=1e-3), a plugin (amp.dtype=float16) or the checkpoints "
        "(checkpoints.every=100). Repeatable.",
    ),
    click.option("--device", metavar="DEVICE", help="cpu, cuda, cuda:1, mps.  [default: the best there is]"),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**63 - 1),
        metavar="N",
        help="Seeds every random stream, and reaches the recipe's own `seed`.",
    ),
)


class Job:
    """A recipe and the settings that the command line and its config give it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._function: Callable[..., Any] | None = None

    @property
    def seed(self) -> int:
        return self._config.seed

    @property
    def device(self) -> str | None:
        """None leaves the choice to the engine."""
        return self._config.device

    @property
    def without(self) -> list[str]:
        """The plugins that are turned off. The engine needs them, since some plugins are on by themselves."""
        return list(self._config.no_plugins)

    def recipe(self) -> Recipe:
        """Seed the global generators and build the recipe anew, with instances of all the job's plugins."""
        from ._build import Build  # noqa: PLC0415 (it imports torch, and --help is to be quick)

        build = Build(self._config, self._function)
        self._function = build.function
        return build.recipe


def settings_of(source: str | None) -> Config:
    """What a command's first argument stands for: the demo, a recipe, a config or a run directory."""
    if source is None:
        return Config()
    if os.path.isfile(config := Path(source, _config.NAME)):
        return _config.read(config)
    if source.lower().endswith(".toml"):
        return _config.read(Path(source))
    if os.path.isdir(source) and not any(map(os.path.isfile, [f"{source}/__init__.py", f"{source}.py"])):
        raise BadSetting(f"{source} is a folder without a {_config.NAME}; give a run's own, or a recipe")
    if os.path.isfile(source) and Path(source).suffix not in ("", ".py"):
        raise BadSetting(f"{source} is neither a recipe (.py) nor a config (.toml)")
    return Config(recipe=_config.locate(source, Path.cwd()))


def apply_flags(
    config: Config,
    plugins: Sequence[str],
    no_plugins: Sequence[str],
    assignments: Sequence[str],
    device: str | None,
    seed: int | None,
) -> Config:
    """Lay the flags over a config, set its environment variables, and enter its working directory."""
    if both := sorted(set(plugins) & set(no_plugins)):
        raise BadSetting(f"--plugin and --no-plugin both name {both[0]!r}")
    config.no_plugins = sorted({*config.no_plugins, *no_plugins} - set(plugins))
    config.plugins = sorted({*config.plugins, *plugins} - set(config.no_plugins))
    dropped = tuple(f"{name}." for name in no_plugins)
    config.set = {key: value for key, value in config.set.items() if not key.startswith(dropped)}
    config.device = config.device if device is None else device
    if seed is not None:
        config.seed, config.seed_is_given = seed, True
        config.set.pop("seed", None)
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise BadSetting(f"--set takes KEY=VALUE, not {brief(assignment)}")
        config.set = {old: item for old, item in config.set.items() if not old.startswith(f"{key}.")}
        config.set[key] = Text(value)
    secrets.learn(config.set)

    for name in config.plugins:
        if name not in (installed := registry.installed()):
            raise BadSetting(f"unknown plugin {name!r}{suggest(name, installed)}")
    _source.require(config.recipe)
    os.environ.update(config.env)
    if config.directory and not config.directory.is_dir():
        logger.warning("the run's working directory %s is gone; using the current one", config.directory)
    elif config.directory and not config.directory.samefile("."):
        logger.info("working in %s", config.directory)  # where the recipe's relative paths lead from
        click.get_current_context().with_resource(contextlib.chdir(config.directory))
    config.directory = Path.cwd()
    return config


def with_flags(command: Command) -> Command:
    """Add the flags whose values `apply_flags` takes."""
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def checkpoint_option(command: Command) -> Command:
    """Add --checkpoint. Its value is None unless it is given."""

    def absolute(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
        """A file's path has to outlast the change to the run's working directory."""
        if text and text not in ("last", "best") and os.path.isfile(path := Path(text).expanduser()):
            return str(path.absolute())
        return text

    return click.option(
        "--checkpoint",
        metavar="WHICH",
        callback=absolute,
        help="last, best, epoch:20, a file, or the averages best:3 and last:5.  "
        "[default: best for a run that a plugin has finished, and otherwise last]",
    )(command)


def job_options(command: Command) -> Command:
    """Give a click command RECIPE, --plugin, --no-plugin, --set, --device and --seed as a keyword `job`."""

    @functools.wraps(command)
    def with_job(*args: Any, recipe: str | None, **values: Any) -> Any:
        flags = [values.pop(name) for name in ("plugins", "no_plugins", "assignments", "device", "seed")]
        return command(*args, job=Job(apply_flags(settings_of(recipe), *flags)), **values)

    return click.argument("recipe", required=False)(with_flags(with_job))
