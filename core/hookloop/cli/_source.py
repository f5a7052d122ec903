"""Importing a recipe's function from a file or a module."""

from __future__ import annotations

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ._config import split
from ._console import BadSetting
from ._core import EngineError, suggest


def require(recipe: str) -> None:
    """Refuse a missing file at once, without waiting for torch."""
    where, _ = split(recipe)
    path = Path(where)
    if not path.is_file() and (where.endswith(".py") or not all(map(str.isidentifier, where.split(".")))):
        hint = suggest(path.name, [each.name for each in path.parent.glob("*.py")])
        raise BadSetting(f"there is no recipe {where}{hint if hint.endswith('?') else ''}")


def load(recipe: str) -> Callable[..., Any]:
    where, name = split(recipe)
    path = Path(where)
    folder = str(path.parent if path.is_absolute() else Path.cwd())
    if folder not in sys.path[:1] and not where.startswith("hookloop."):
        sys.path.insert(0, folder)
    try:
        module = _execute(path) if path.is_absolute() else importlib.import_module(where)
    except SyntaxError as error:
        place = f"{error.filename or where}, line {error.lineno}"
        raise EngineError(f"the recipe has a syntax error in {place}: {error.msg}") from None
    except ImportError as error:
        if not path.is_absolute() and f"{where}.".startswith(f"{error.name}."):
            raise BadSetting(f"there is no recipe {where}: it is neither a file nor a module") from None
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith("<")]
        place = f"{frames[-1].filename}, line {frames[-1].lineno}"
        raise EngineError(f"the recipe {where} failed to import: {error} ({place})") from None
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        own = [
            n for n, f in inspect.getmembers(module, inspect.isfunction) if f.__module__ == module.__name__
        ]
        raise EngineError(
            f"{where} must define a function `{name}` that returns a Recipe{suggest(name, own)}"
        )
    return function


def _execute(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise EngineError(f"cannot read the recipe {path}: {error.strerror}") from None
    # Under its own name where that is free, so that spawned loader workers can import what it defines.
    taken = sys.modules.get(path.stem)
    free = "." not in path.stem and (taken is None or getattr(taken, "__file__", None) == str(path))
    module = ModuleType(path.stem if free else f"_recipe_{path.stem.replace('.', '_')}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # Not through importlib, which leaves a cache beside the file and can miss an edit within a second.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module
