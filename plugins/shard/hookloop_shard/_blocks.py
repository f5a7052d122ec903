"""Choosing the modules that are gathered one at a time."""

import difflib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from hookloop import EngineError

log = logging.getLogger("hookloop.shard")


def choose(model: nn.Module, patterns: Sequence[str] | None, *, quiet: bool) -> dict[str, nn.Module]:
    """By name, and none inside another. What they leave is gathered for the whole of each step."""
    if patterns is not None:
        _require_matches(model, patterns)
    names: dict[nn.Module, str] = {}
    places: Counter[nn.Module] = Counter()
    for name, module in _find(model, "", patterns, wanted=False):
        names.setdefault(module, name)
        places[module] += 1
    uses = _uses(model)
    blocks, tied = {}, []
    for module, name in names.items():
        if any(uses[parameter] > count * places[module] for parameter, count in _uses(module).items()):
            tied.append(name)
        elif any(parameter.ndim for parameter in module.parameters()):
            blocks[name] = module
    if tied and not quiet:
        log.warning(
            "shard: %s shares a parameter with another module, so it stays gathered throughout each step",
            tied[0] + (f" (like {len(tied) - 1} more)" if tied[1:] else ""),
        )
    return blocks


def _find(
    parent: nn.Module, path: str, patterns: Sequence[str] | None, *, wanted: bool
) -> Iterator[tuple[str, nn.Module]]:
    for own, module in parent.named_modules(remove_duplicate=False):
        if not own or "." in own:  # `named_children` would leave out a module's second place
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
    return pattern == type(module).__name__ or fnmatchcase(name.replace("_orig_mod.", ""), pattern)


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _require_matches(model: nn.Module, patterns: Sequence[str]) -> None:
    modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    for pattern in patterns:
        if not any(_matches(pattern, name, module) for name, module in modules.items()):
            known = {*modules, *(type(module).__name__ for module in modules.values())}
            nearest = difflib.get_close_matches(pattern, known, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else "names are those of model.named_modules()"
            raise EngineError(f"shard: {pattern!r} in blocks is no module's name or class; {hint}")
