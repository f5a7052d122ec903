"""Registering plugins, refusing mis-wired ones, and resolving who runs when."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import pluggy

from .._api import hooks
from .._api.hooks import Stage
from .._base.errors import EngineError, suggest
from . import registry

if TYPE_CHECKING:
    from .._api.run import Run

HOOKS = ("setup", "pre_step", "run_ctx", "backward", "grad_transforms", "optimizer_step", "report")


@dataclass
class Transform:
    stage: Stage
    plugin: str
    function: Callable[..., None]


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
    plugin = registry.load(name)()
    if _name(plugin) != name:
        raise EngineError(f"the entry point {name!r} gives a plugin named {plugin.name!r}; they must agree")
    return plugin


class Plugins:
    """One engine's plugins. After `start`, a hook that nobody implements is None."""

    def __init__(
        self, standing: Iterable[Any], added: Iterable[Any], without: Collection[str], builtin: Any = None
    ) -> None:
        chosen = by_name(standing) | by_name(added)
        self.plugins = {
            name: _instantiate(name) if isinstance(plugin, str) else plugin
            for name, plugin in sorted(chosen.items())
            if name not in without
        }
        self._builtin = builtin
        self.transforms: list[Transform] = []
        self.manager = self._register(declined=())

    def start(self, run: Run) -> None:
        self.manager.hook.setup(run=run)
        self.manager = self._register(run._declined)
        self.pre_step = self._caller("pre_step")
        self.run_ctx = self._caller("run_ctx")
        self.report = self._caller("report")
        self.backward = self._owned("backward")
        self.optimizer_step = self._owned("optimizer_step")
        for name in self.plugins:
            others = [hooks for other, hooks in self.manager.list_name_plugin() if other != name]
            for pairs in self.manager.subset_hook_caller("grad_transforms", others)(run=run):
                self.transforms += [_transform(name, pair) for pair in pairs]
        self.transforms.sort(key=lambda transform: transform.stage)  # stable: by name within a stage

    def _register(self, declined: Collection[object]) -> pluggy.PluginManager:
        manager = pluggy.PluginManager("hookloop")
        manager.add_hookspecs(hooks)
        if self._builtin:
            manager.register(self._builtin, self._builtin.name)
        for name, plugin in reversed(self.plugins.items()):  # pluggy calls the last one first
            try:
                manager.register(_Hooks(_hook_methods(name, plugin), declined), name)
            except pluggy.PluginValidationError as error:
                raise EngineError(f"plugin {name!r} is mis-wired: {error}") from None
        return manager

    def _caller(self, hook: str) -> pluggy.HookCaller | None:
        caller: pluggy.HookCaller = getattr(self.manager.hook, hook)
        return caller if caller.get_hookimpls() else None

    def _owned(self, hook: str) -> pluggy.HookCaller | None:
        if (caller := self._caller(hook)) is None:
            return None
        owners = sorted(i.plugin_name for i in caller.get_hookimpls() if not (i.wrapper or i.hookwrapper))
        if len(owners) > 1:
            raise EngineError(
                f"plugins {' and '.join(map(repr, owners))} each own the hook {hook}, which runs once; "
                "drop one, or make it a wrapper with @hookimpl(wrapper=True)"
            )
        if not owners:
            self.manager.register(_DEFAULTS[hook](), f"(default {hook})")
        return caller


class _Hooks:
    """A plugin's active hook methods. Pluggy hashes and compares what it registers; dataclasses mind."""

    def __init__(self, methods: dict[str, Any], declined: Collection[object]) -> None:
        vars(self).update({name: method for name, method in methods.items() if method not in declined})


def requires_closure(optimizer: Any) -> bool:
    return _takes_closure(type(optimizer).step)


@functools.lru_cache(maxsize=32)
def _takes_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class _Backward:
    @hooks.hookimpl
    def backward(self, loss: Any) -> None:
        loss.backward()


class _OptimizerStep:
    @hooks.hookimpl
    def optimizer_step(self, optimizer: Any, closure: Callable[[], float]) -> None:
        optimizer.step(*([closure] if requires_closure(optimizer) else []))


_DEFAULTS = {"backward": _Backward, "optimizer_step": _OptimizerStep}


def _transform(plugin: str, pair: Any) -> Transform:
    match pair:
        case (Stage() as stage, function) if callable(function):
            return Transform(stage, plugin, function)
    raise EngineError(f"plugin {plugin!r}: grad_transforms must give (Stage, function) pairs, not {pair!r}")


def _hook_methods(name: str, plugin: Any) -> dict[str, Any]:
    """The decorated methods. Refuses what pluggy would never call, or call without an argument."""
    if hasattr(plugin, "state_dict") != hasattr(plugin, "load_state_dict"):
        raise EngineError(f"plugin {name!r} needs both state_dict and load_state_dict, or neither")
    methods = {}
    for attribute in dir(plugin):
        # Looked up statically, since a property may not work before `setup`.
        found = inspect.getattr_static(plugin, attribute, None)
        if not isinstance(found, FunctionType | MethodType | staticmethod | classmethod):
            continue
        method = getattr(plugin, attribute)
        if (options := getattr(method, "hookloop_impl", None)) is None:
            problem = "is named like a hook but lacks @hookimpl" if attribute in HOOKS else None
        else:
            problem = _problem(method, options.get("specname") or attribute, options)
            methods[attribute] = method
        if problem:
            raise EngineError(f"plugin {name!r}: {attribute} {problem}")
    return methods


def _problem(method: Callable[..., Any], hook: str, options: Any) -> str | None:
    if hook not in HOOKS:
        return None if options.get("optionalhook") else f"is an unknown hook{suggest(hook, HOOKS)}"
    wraps = options.get("wrapper") or options.get("hookwrapper")
    if inspect.isgeneratorfunction(method) and not wraps:
        fixes = {
            "run_ctx": "put @contextlib.contextmanager under @hookimpl",
            "grad_transforms": "return a list",
        }
        return f"is a generator without wrapper=True; {fixes.get(hook, 'use @hookimpl(wrapper=True)')}"
    if inspect.iscoroutinefunction(method):
        return "is async, and hooks are never awaited"
    valid = inspect.signature(getattr(hooks, hook)).parameters
    for argument in inspect.signature(method).parameters.values():
        if argument.kind > argument.POSITIONAL_OR_KEYWORD or argument.default is not argument.empty:
            return f"would never be given {argument.name!r}; make it a plain argument without a default"
        if argument.name not in valid:
            return f"has the unknown argument {argument.name!r}{suggest(argument.name, valid)}"
    return None
