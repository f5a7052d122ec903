"""From flags and a config to a configured recipe."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .._base.errors import EngineError, suggest
from .._plugins import registry
from . import _config, _source
from ._config import Config
from ._console import BadSetting, logger
from ._limits import brief
from ._options import REQUIRED, Option, Text, describe, options_of, plain, typed

if TYPE_CHECKING:
    from .._api.checkpoints import Checkpoints
    from .._api.recipe import Recipe
    from .._engine import Engine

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
    click.option("--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", help="Seeds every random stream."),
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

    def recipe(self) -> Recipe:
        """Seed the global generators and build the recipe anew, with instances of all the job's plugins."""
        return Build(self).recipe


class Build:
    """Hands each setting to its owner, and notes what every option came to."""

    def __init__(self, job: Job) -> None:
        from .._api.checkpoints import Checkpoints
        from .._api.recipe import Recipe
        from .._base.rng import seed_all
        from .._plugins.manager import by_name

        config = job._config
        self._left = dict(config.set)
        self.config = dataclasses.replace(config, set={}, defaults={})
        # All that can be refused without the recipe comes first, since building that may take minutes.
        self.checkpoints: Checkpoints = self._make(Checkpoints, "checkpoints", "checkpoints")
        added = {name: self._plugin(name, name) for name in config.plugins}
        if job._function is None:
            seed_all(job.seed)
            job._function = _source.load(config.recipe)
        own = options_of(job._function)
        arguments, fields = self._route(own, options_of(Recipe))
        self._arguments = {name: option.default for name, option in own.items() if name != "**"} | arguments

        seed_all(job.seed)
        with _on_numbered_device(job.device):
            recipe = job._function(**arguments)
        if not isinstance(recipe, Recipe):
            raise EngineError(f"{config.recipe} must return a hookloop.Recipe, not {type(recipe).__name__}")
        listed = by_name(fields.pop("plugins", recipe.plugins))
        for name in added.keys() & {name for name in listed if not isinstance(listed[name], str)}:
            logger.warning("--plugin %s replaces the recipe's own %s and its options", name, name)
        if "progress" in registry.installed():
            listed.setdefault("progress", "progress")
        self.known_plugins = {*listed, *registry.installed()}
        for name in sorted(listed.keys() - added.keys() - set(config.no_plugins)):
            added[name] = self._plugin(name, listed[name])
        self.config.defaults["all_plugins"] = sorted(added)
        self._refuse_leftovers([*added, "checkpoints"])
        try:
            self.recipe = dataclasses.replace(
                recipe, **fields, plugins=[added[name] for name in sorted(added)]
            )
        except EngineError as error:
            raise BadSetting(str(error)) from None

    def engine(self, **options: Any) -> Engine:
        from .._engine import Engine

        config = self.config
        return Engine(
            self.recipe,
            without=config.no_plugins,
            device=config.device,
            seed=config.seed,
            settings=self._arguments,
            **options,
        )

    def _typed(self, key: str, value: Any, option: Option) -> Any:
        value = typed(key, value, option)
        self.config.set[key] = plain(value)
        return value

    def _take(self, owner: str) -> dict[str, Any]:
        keys = [key for key in self._left if key.startswith(f"{owner}.")]
        return {key.removeprefix(f"{owner}."): self._left.pop(key) for key in keys}

    def _route(
        self, own: dict[str, Option], fields: dict[str, Option]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments of the recipe's function, and the fields to replace in what it returns."""
        plugins = registry.installed()
        for name, option in own.items():
            if name not in plugins and (table := self._take(name)):  # as in max_frames.audio=100
                whole = typed(name, self._left[name], option) if name in self._left else option.default
                self._left[name] = (whole if isinstance(whole, dict) else {}) | table
        arguments, replaced = {}, {}
        for key in [key for key in self._left if "." not in key]:
            if key in fields and key not in own:
                replaced[key] = self._typed(key, self._left.pop(key), fields[key])
            elif key in own or "**" in own:
                arguments[key] = self._typed(key, self._left.pop(key), own.get(key) or own["**"])
            else:
                flag = key in ("seed", "device", "run_dir", "time_limit")
                hint = f"; give it as --{key.replace('_', '-')}, or in a config above [set]"
                settable = [*own, *(name for name in fields if describe(fields[name].kind))]
                raise BadSetting(f"unknown option {key!r}{hint if flag else suggest(key, settable)}")
        self._note_defaults("", own, arguments, "the recipe")
        return arguments, replaced

    def _note_defaults(
        self, prefix: str, options: dict[str, Option], given: dict[str, Any], title: str
    ) -> None:
        for name in [name for name in options if name not in given and name != "**"]:
            if options[name].default is REQUIRED:
                raise BadSetting(f"{title} needs a value for {name!r}: --set {prefix}{name}=VALUE")
            self.config.defaults[prefix + name] = plain(options[name].default)

    def _plugin(self, name: str, listed: Any) -> Any:
        if isinstance(listed, str):
            plugin = self._make(registry.load(name), name, f"plugin {name}")
            if getattr(plugin, "name", name) != name:
                raise EngineError(
                    f"the entry point {name!r} gives a plugin named {plugin.name!r}; they must agree"
                )
        else:
            plugin = self._make(type(listed), name, f"plugin {name}", listed)
        if name == "progress" and "progress.live" not in self.config.set and sys.stderr.isatty():
            plugin.live = True
        return plugin

    def _make(self, kind: Any, owner: str, title: str, instance: Any = None) -> Any:
        """Construct with the owner's settings. An instance gives the options that are not set."""
        options, values = options_of(kind), {}
        for name, value in self._take(owner).items():
            if (option := options.get(name, options.get("**"))) is None:
                raise BadSetting(f"unknown option {name!r} for {title}{suggest(name, options)}")
            values[name] = self._typed(f"{owner}.{name}", value, option)
        if instance is not None:
            kept = {name: getattr(instance, name) for name in options if hasattr(instance, name)}
            if values and (lost := options.keys() - kept - values.keys()):
                raise BadSetting(
                    f"cannot set options on the recipe's {title}: it does not keep {', '.join(sorted(lost))} "
                    "as attributes. Make it a dataclass, or change it in the recipe"
                )
            options = {name: Option(default=value) for name, value in kept.items()}
        self._note_defaults(f"{owner}.", options, values, title)
        if instance is not None and not values:
            return instance
        try:
            return kind(**(values if instance is None else kept | values))
        except (TypeError, ValueError, EngineError) as error:
            message = str(error) if str(error).startswith(owner) else f"{title}: {error}"
            raise (BadSetting if values else EngineError)(message) from None

    def _refuse_leftovers(self, owners: list[str]) -> None:
        for key in self._left:
            owner = key.partition(".")[0]
            if owner in self.config.no_plugins:
                logger.warning("%s has no effect, since the plugin %s is off", key, owner)
            elif owner in self.known_plugins:
                raise BadSetting(f"{key} is set, but the plugin {owner} is not on; add --plugin {owner}")
            else:
                raise BadSetting(
                    f"unknown plugin {owner!r} in {key}{suggest(owner, {*owners, *self.known_plugins})}"
                )


def _on_numbered_device(name: str | None) -> contextlib.AbstractContextManager[object]:
    """With `--device cuda:1`, that is what "cuda" means in the recipe's function too."""
    from .._base.device import as_current, choose_device

    return as_current(choose_device(name)) if name and ":" in name else contextlib.nullcontext()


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


def start(
    config: Config,
    plugins: Sequence[str],
    no_plugins: Sequence[str],
    assignments: Sequence[str],
    device: str | None,
    seed: int | None,
) -> Job:
    """Lay the flags over a config, and enter its environment and its folder."""
    if both := sorted(set(plugins) & set(no_plugins)):
        raise BadSetting(f"--plugin and --no-plugin both name {both[0]!r}")
    config.no_plugins = sorted({*config.no_plugins, *no_plugins} - set(plugins))
    config.plugins = sorted({*config.plugins, *plugins} - set(config.no_plugins))
    config.set = {key: value for key, value in config.set.items() if key.partition(".")[0] not in no_plugins}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise BadSetting(f"--set takes KEY=VALUE, not {brief(assignment)}")
        config.set = {old: item for old, item in config.set.items() if not old.startswith(f"{key}.")}
        config.set[key] = Text(value)
    config.device = config.device if device is None else device
    config.seed = config.seed if seed is None else seed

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
    return Job(config)


def with_flags(command: Command) -> Command:
    """Add the flags whose values `start` takes."""
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def job_options(command: Command) -> Command:
    """Give a click command RECIPE, --plugin, --no-plugin, --set, --device and --seed as a keyword `job`."""

    @functools.wraps(command)
    def with_job(*args: Any, recipe: str | None, **values: Any) -> Any:
        flags = [values.pop(name) for name in ("plugins", "no_plugins", "assignments", "device", "seed")]
        return command(*args, job=start(settings_of(recipe), *flags), **values)

    return click.argument("recipe", required=False)(with_flags(with_job))
