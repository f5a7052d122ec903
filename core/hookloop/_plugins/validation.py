"""Refusing plugins that are mis-wired."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from .._api import hooks
from .._base.errors import EngineError, suggest

HOOKS = tuple(name for name, function in vars(hooks).items() if hasattr(function, "hookloop_spec"))


def hook_methods(name: str, plugin: Any) -> dict[str, Any]:
    """A plugin's hook methods by name. Refuses one that pluggy would never call, or would call wrongly."""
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
            "eval_ctx": "put @contextlib.contextmanager under @hookimpl",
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
