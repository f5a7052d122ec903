"""Registering plugins, and resolving who runs when."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Generator, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pluggy

from .._api import hooks
from .._api.hooks import Stage
from .._base.errors import EngineError

if TYPE_CHECKING:
    from .._api.run import Run

Trace = Callable[[str, str, Callable[..., Any]], Callable[..., Any]]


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
    from . import registry

    plugin = registry.load(name)()
    if _name(plugin) != name:
        raise EngineError(f"the entry point {name!r} gives a plugin named {plugin.name!r}; they must agree")
    return plugin


class Plugins:
    """One engine's plugins. After `start`, a hook that nobody implements is None."""

    def __init__(
        self, standing: Iterable[Any], added: Iterable[Any], without: Collection[str], trace: Trace | None
    ) -> None:
        chosen = by_name(standing) | by_name(added)
        self.by_name = {
            name: _instantiate(name) if isinstance(plugin, str) else plugin
            for name, plugin in sorted(chosen.items())
            if name not in without
        }
        self.transforms: list[Transform] = []
        self._traced = trace is not None
        self._trace = trace or (lambda place, owner, function: function)
        self._manager = self._register(warn=True)

    def strategy(self, run: Run) -> Any:
        """What the hook's owner gives, or None."""
        hook = self._owned("strategy")
        return next(iter(hook(run=run)), None) if hook else None

    def start(self, run: Run, builtin: Any = None) -> None:
        """Set the plugins up. `builtin` is one of the engine's own, which is called after them."""
        if setup := self._caller("setup"):
            setup(run=run)
        self._manager = self._register(run._declined, builtin)
        run.recipe.step = self._trace("step function", "(recipe)", run.recipe.step)
        self.pre_step = self._caller("pre_step")
        self.run_ctx = self._caller("run_ctx")
        self.eval_ctx = self._caller("eval_ctx")
        self.post_save = self._caller("post_save")
        self.report = self._caller("report")
        self.split_batch = self._owned("split_batch")
        self.backward = self._owned("backward")
        self.optimizer_step = self._owned("optimizer_step")
        if self.optimizer_step:
            self._manager.register(_AroundOwner(), "(around optimizer_step)")
        self._caller("grad_transforms")
        for name in self.by_name:
            others = [each for other, each in self._manager.list_name_plugin() if other != name]
            for pairs in self._manager.subset_hook_caller("grad_transforms", others)(run=run):
                self.transforms += [_transform(name, pair) for pair in pairs]
        self.transforms.sort(key=lambda transform: transform.stage)  # stable: by name within a stage
        for each in self.transforms:
            each.function = self._trace(f"Stage.{each.stage.name}", each.plugin, each.function)

    def _register(
        self, declined: Collection[object] = (), builtin: Any = None, *, warn: bool = False
    ) -> pluggy.PluginManager:
        manager = pluggy.PluginManager("hookloop")
        manager.add_hookspecs(hooks)
        if builtin:
            manager.register(builtin, builtin.name)
        for name, plugin in reversed(self.by_name.items()):  # pluggy calls the last one first
            from .validation import hook_methods

            try:
                manager.register(_Hooks(hook_methods(name, plugin, warn=warn), declined), name)
            except pluggy.PluginValidationError as error:
                raise EngineError(f"plugin {name!r} is mis-wired: {error}") from None
        return manager

    def _caller(self, hook: str) -> pluggy.HookCaller | None:
        caller: pluggy.HookCaller = getattr(self._manager.hook, hook)
        for impl in reversed(caller.get_hookimpls()):
            place = f"{hook} (wrapper)" if impl.wrapper or impl.hookwrapper else hook
            impl.function = self._trace(place, impl.plugin_name, impl.function)  # type: ignore[misc]
        return caller if caller.get_hookimpls() else None

    def owner(self, hook: str) -> str:
        return str(getattr(self._manager.hook, hook).get_hookimpls()[0].plugin_name)

    def _owned(self, hook: str) -> pluggy.HookCaller | None:
        impls = getattr(self._manager.hook, hook).get_hookimpls()
        owners = sorted(impl.plugin_name for impl in impls if not (impl.wrapper or impl.hookwrapper))
        if len(owners) > 1:
            raise EngineError(
                f"plugins {' and '.join(map(repr, owners))} each own the hook {hook}, which runs once; "
                "drop one, or make it a wrapper with @hookimpl(wrapper=True)"
            )
        if (impls or self._traced) and not owners and hook in _DEFAULTS:
            self._manager.register(_DEFAULTS[hook](), f"(default {hook})")
        return self._caller(hook)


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


class _AroundOwner:
    @hooks.hookimpl(wrapper=True, trylast=True)
    def optimizer_step(self, step: Any, closure: Any) -> Generator[None, object, object]:
        with closure.around_owner(step):
            return (yield)


_DEFAULTS = {"backward": _Backward, "optimizer_step": _OptimizerStep}


def _transform(plugin: str, pair: Any) -> Transform:
    match pair:
        case (Stage() as stage, function) if callable(function):
            return Transform(stage, plugin, function)
    raise EngineError(f"plugin {plugin!r}: grad_transforms must give (Stage, function) pairs, not {pair!r}")
