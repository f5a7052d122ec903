"""Finding a model's repeated blocks, for plugins that work on one block at a time."""

import difflib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from .errors import EngineError


def find_blocks(model: nn.Module, patterns: Sequence[str] | None = None) -> dict[str, nn.Module]:
    """The model's blocks by name, none inside another. A module that has two names is listed under both.

    A pattern is a module's name, with wildcards as in `layers.*`, or the name of a class. Without patterns,
    the blocks are the members of each outermost `ModuleList`. A pattern that matches nothing is refused.
    """
    modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    for pattern in patterns or ():
        if not any(_matches(pattern, name, module) for name, module in modules.items()):
            known = {*modules, *(type(module).__name__ for module in modules.values())}
            nearest = difflib.get_close_matches(pattern, known, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else "names are those of model.named_modules()"
            raise EngineError(f"{pattern!r} in blocks is no module's name or class; {hint}")
    return dict(_find(model, "", patterns, wanted=False))


def _find(
    parent: nn.Module, path: str, patterns: Sequence[str] | None, *, wanted: bool
) -> Iterator[tuple[str, nn.Module]]:
    for own, module in parent.named_modules(remove_duplicate=False):
        if not own or "." in own:  # `named_children` would leave out a module's second name
            continue
        name = f"{path}.{own}".lstrip(".")
        if patterns is None:
            chosen = wanted or isinstance(parent, nn.ModuleList)
        else:
            chosen = wanted or any(_matches(pattern, name, module) for pattern in patterns)
        if chosen and type(module).forward is not nn.Module.forward:
            yield name, module
        else:  # a container is never called, so its members stand for it
            yield from _find(module, name, patterns, wanted=chosen)


def _matches(pattern: str, name: str, module: nn.Module) -> bool:
    """FSDP gives a module a subclass of its own class, with a prefix to the name."""
    kind = type(module).__name__
    by_class = pattern in (kind, kind.removeprefix("FSDP"))
    return by_class or fnmatchcase(name.replace("_orig_mod.", ""), pattern)
