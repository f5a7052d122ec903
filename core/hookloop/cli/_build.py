"""Building the recipe, its plugins and its checkpoint options from a job's settings."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from .. import Checkpoints, Engine, Recipe
from . import _source
from ._config import Config
from ._console import BadSetting, logger, secrets
from ._core import EngineError, jsonable, registry, suggest
from ._core_torch import as_current_device, by_name, seed_all
from ._options import REQUIRED, Option, Text, accepted_values, options_of, plain, typed


class Build:
    """One recipe, made by handing each setting to its owner: the recipe, a plugin or the checkpoints.

    `config` is the result: the settings as they were typed, and the defaults of all other options.
    `function` is the recipe's function, if an earlier build has imported it.
    """

    def __init__(self, config: Config, function: Callable[..., Any] | None = None) -> None:
        self._left = dict(config.set)
        self.config = dataclasses.replace(config, set={}, defaults={})
        # All that can be refused without the recipe comes first, since building that may take minutes.
        self.checkpoints: Checkpoints = self._make(Checkpoints, "checkpoints", "checkpoints")
        added = {name: self._plugin(name, name) for name in config.plugins}
        seed_all(config.seed)
        self.function = function or _source.load(config.recipe)
        own = options_of(self.function)
        if config.seed_is_given and "seed" in own:
            self._left.setdefault("seed", Text(config.seed))
        arguments, fields = self._route(own, options_of(Recipe))
        self._arguments = {name: option.default for name, option in own.items() if name != "**"} | arguments

        seed_all(config.seed)
        with as_current_device(config.device):
            recipe = self.function(**arguments)
        if not isinstance(recipe, Recipe):
            raise EngineError(f"{config.recipe} must return a hookloop.Recipe, not {type(recipe).__name__}")
        self.automatic = registry.for_modules(recipe.model.modules())
        """The plugins that the model's packages bring."""
        listed = by_name(fields.pop("plugins", recipe.plugins))
        self.known_plugins = {*listed, *registry.installed()}
        plugins = self._all_plugins(added, listed)
        self.config.defaults["all_plugins"] = list(plugins)
        self._refuse_leftovers([*plugins, "checkpoints"])
        try:
            self.recipe = dataclasses.replace(recipe, **fields, plugins=list(plugins.values()))
        except EngineError as error:
            raise BadSetting(str(error)) from None

    def engine(self, **options: Any) -> Engine:
        config = self.config
        own: dict[str, Any] = {"without": config.no_plugins, "device": config.device, "seed": config.seed}
        return Engine(
            self.recipe, settings=secrets.value(jsonable(self._arguments, setting=True)), **own | options
        )

    def _all_plugins(self, added: dict[str, Any], listed: dict[str, Any]) -> dict[str, Any]:
        """Instances of the flags' plugins, of the recipe's, and of those that are on by default."""
        for name in added.keys() & {name for name in listed if not isinstance(listed[name], str)}:
            logger.warning("--plugin %s replaces the recipe's own %s and its options", name, name)
        off = set(self.config.no_plugins)
        for name in sorted(self.automatic.keys() - listed.keys() - added.keys() - off):
            cause = f"the model holds a module of the package {self.automatic[name]}"
            logger.info("plugin %s is on, since %s; --no-plugin %s turns it off", name, cause, name)
        by_default = [*self.automatic, *registry.installed().keys() & {"progress"}]
        listed = {name: name for name in by_default} | listed
        names = sorted(added.keys() | listed.keys() - off)
        return {name: added[name] if name in added else self._plugin(name, listed[name]) for name in names}

    def _typed(self, key: str, value: Any, option: Option) -> Any:
        value = typed(key, value, option)
        self.config.set[key] = plain(value)
        secrets.learn(self.config.set[key], key)
        return value

    def _take(self, owner: str) -> dict[str, Any]:
        """Remove the settings `OWNER.KEY` from those that are left, and return them by KEY."""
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
                settable = [*own, *(name for name in fields if accepted_values(fields[name].kind))]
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
        secrets.learn(self.config.defaults)

    def _plugin(self, name: str, listed: Any) -> Any:
        if isinstance(listed, str):
            plugin = registry.require_name(self._make(registry.load(name), name, f"plugin {name}"), name)
        else:
            plugin = self._make(type(listed), name, f"plugin {name}", listed)
        if name == "progress" and "progress.live" not in self.config.set and sys.stderr.isatty():
            plugin.live = True
        return plugin

    def _make(self, kind: Any, owner: str, title: str, instance: Any = None) -> Any:
        """Construct `kind` with the owner's settings. Options that are not set come from `instance`."""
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
