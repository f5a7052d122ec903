"""Registering an engine's plugins, and binding the hooks that the loop calls."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import pluggy

from .._api import hooks as specifications
from .._api.hooks import Stage
from .._api.recipe import Recipe
from .._api.run import Run
from .._base.errors import EngineError
from . import defaults, registry
from .validation import hook_methods

log = logging.getLogger("hookloop")

Trace = Callable[[str, str, Callable[..., Any]], Callable[..., Any]]
Hook = Callable[..., Any]
"""Takes the hook's arguments by keyword, and returns a list of what its implementations returned."""


@dataclass(frozen=True)
class Transform:
    """One of the functions that the hook `grad_transforms` has given."""

    stage: Stage
    plugin: str
    function: Callable[..., None]


@dataclass(frozen=True)
class Hooks:
    """The hooks of one engine. Each can be called, whether or not a plugin implements it."""

    pre_train: Hook
    pre_step: Hook
    split_batch: Hook
    run_ctx: Hook
    post_step: Hook
    backward: Hook
    optimizer_step: Hook
    eval_ctx: Hook
    post_save: Hook
    report: Hook
    transforms_before_check: list[Transform]
    transforms_after_check: list[Transform]
    implemented: dict[str, str]
    """The hooks that have an implementation, each with the name of its owner or of one of its plugins."""


def by_name(given: Iterable[Any]) -> dict[str, Any]:
    """Entry-point names and instances by their names. An instance wins over its bare name."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise EngineError(f"plugins must be a list, not {given!r}")
    found: dict[str, Any] = {}
    for plugin in given:
        if isinstance(plugin, type):
            raise EngineError(f"plugin {plugin.__name__} is a class; give an instance: {plugin.__name__}()")
        name = plugin if isinstance(plugin, str) else _name(plugin)
        if isinstance(found.get(name, name), str):
            found[name] = plugin
        elif plugin is not found[name] and not isinstance(plugin, str):
            raise EngineError(f"two plugins are named {name!r}; give one, or rename one")
    return found


def _name(plugin: Any) -> str:
    name = getattr(plugin, "name", None)
    if not name or not isinstance(name, str):
        raise EngineError(f"plugin {type(plugin).__name__} needs a `name`: its state is saved under it")
    return name


def _instantiate(name: str) -> Any:
    _name(plugin := registry.load(name)())
    return registry.require_name(plugin, name)


class Plugins:
    """One engine's plugins: the recipe's, the caller's, and those that the model's packages bring."""

    def __init__(
        self, recipe: Recipe, added: Iterable[Any], without: Collection[str], trace: Trace | None
    ) -> None:
        chosen = by_name(recipe.plugins) | by_name(added)
        for name, package in registry.for_modules(recipe.model.modules()).items():
            if name not in chosen and name not in without:
                chosen[name] = name
                cause = f"the model holds a module of the package {package}"
                log.info("plugin %s is on, since %s; --no-plugin %s turns it off", name, cause, name)
        self.by_name = {
            name: _instantiate(name) if isinstance(plugin, str) else plugin
            for name, plugin in sorted(chosen.items())
            if name not in without
        }
        self.traced: Trace = trace or (lambda place, owner, function: function)
        """Shows a function to the engine's `trace`, and gives what is to be called in its place."""
        self._is_traced = trace is not None
        self._manager = self._register()

    def strategy(self, run: Run) -> Any:
        """Call the hook `strategy`. Returns what its owner gives, or None."""
        return next(iter(self._owned("strategy")(run=run)), None)

    def start(self, run: Run, declined: Collection[object], builtin: Any = None) -> Hooks:
        """Call `setup` and `grad_transforms`, and bind the other hooks.

        `declined` is filled during `setup`. `builtin` is a plugin of the engine's own, which is called last.
        """
        self._bound("setup")(run=run)
        self._manager = self._register(declined, builtin)
        run.recipe.step = self.traced("step function", "(recipe)", run.recipe.step)
        callers = vars(self._manager.hook).items()
        implemented = {
            hook: impls[0].plugin_name for hook, each in callers if (impls := each.get_hookimpls())
        }
        plain = ("pre_train", "pre_step", "run_ctx", "post_step", "eval_ctx", "post_save", "report")
        bound = {hook: self._bound(hook) for hook in plain} | {"split_batch": self._owned("split_batch")}
        backward, step = defaults.Backward(), defaults.OptimizerStep()
        bound["backward"], bound["optimizer_step"] = backward.backward, step.unwrapped
        if "backward" in implemented or self._is_traced:
            bound["backward"] = self._owned("backward", backward)
        if "optimizer_step" in implemented or self._is_traced:
            bound["optimizer_step"] = self._owned("optimizer_step", step)
            self._manager.register(defaults.AroundOwner(), "(around optimizer_step)")
        transforms = self._transforms(run)
        return Hooks(
            **bound,
            transforms_before_check=[each for each in transforms if each.stage <= Stage.INSPECT],
            transforms_after_check=[each for each in transforms if each.stage > Stage.INSPECT],
            implemented=implemented,
        )

    def _register(self, declined: Collection[object] = (), builtin: Any = None) -> pluggy.PluginManager:
        manager = pluggy.PluginManager("hookloop")
        manager.add_hookspecs(specifications)
        if builtin:
            manager.register(builtin, builtin.name)
        for name, plugin in reversed(self.by_name.items()):  # pluggy calls the last one first
            try:
                manager.register(_ActiveMethods(hook_methods(name, plugin), declined), name)
            except pluggy.PluginValidationError as error:
                raise EngineError(f"plugin {name!r} is mis-wired: {error}") from None
        return manager

    def _bound(self, hook: str) -> Hook:
        caller: pluggy.HookCaller = getattr(self._manager.hook, hook)
        for impl in reversed(caller.get_hookimpls()):
            place = f"{hook} (wrapper)" if impl.wrapper or impl.hookwrapper else hook
            impl.function = self.traced(place, impl.plugin_name, impl.function)  # type: ignore[misc]
        return caller if caller.get_hookimpls() else lambda **_: ()

    def _owned(self, hook: str, default: object = None) -> Hook:
        """Bind a hook that runs once, and so has at most one implementation that is not a wrapper."""
        impls = getattr(self._manager.hook, hook).get_hookimpls()
        owners = sorted(impl.plugin_name for impl in impls if not (impl.wrapper or impl.hookwrapper))
        if len(owners) > 1:
            raise EngineError(
                f"plugins {' and '.join(map(repr, owners))} each own the hook {hook}, which runs once; "
                "drop one, or make it a wrapper with @hookimpl(wrapper=True)"
            )
        if default and not owners:
            self._manager.register(default, f"(default {hook})")
        return self._bound(hook)

    def _transforms(self, run: Run) -> list[Transform]:
        """Every plugin's gradient transforms, by stage, and within a stage by the plugin's name."""
        self._bound("grad_transforms")
        found = []
        for name in self.by_name:
            others = [each for other, each in self._manager.list_name_plugin() if other != name]
            for pairs in self._manager.subset_hook_caller("grad_transforms", others)(run=run):
                found += [(name, *_checked(name, pair)) for pair in pairs]
        return [
            Transform(stage, name, self.traced(f"Stage.{stage.name}", name, function))
            for name, stage, function in sorted(found, key=lambda each: each[1])
        ]


class _ActiveMethods:
    """A plugin's hook methods. Pluggy hashes what it registers, which a dataclass may not allow."""

    def __init__(self, methods: dict[str, Any], declined: Collection[object]) -> None:
        vars(self).update({name: method for name, method in methods.items() if method not in declined})


def _checked(plugin: str, pair: Any) -> tuple[Stage, Callable[..., None]]:
    match pair:
        case (Stage() as stage, function) if callable(function):
            return stage, function
    raise EngineError(f"plugin {plugin!r}: grad_transforms must give (Stage, function) pairs, not {pair!r}")
