"""What training changes about a model and its optimizers that their state dicts do not bring back.

Only changes made since the engine was built are kept, so that an edit of the recipe still shows.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from .._api.run import Run
from .._base.containers import listing
from .._base.layout import Layout
from .._base.modes import set_modes
from .._base.state_dicts import plain_key

log = logging.getLogger("hookloop")

REMEDY = "A plugin that changes the model in this way has to do so again in its load_state_dict"


@dataclass
class Plan:
    """What has to change, for the model and the optimizers to be as a checkpoint had them."""

    tensors: dict[str, dict[str, Any] | None]
    requires_grad: dict[str, bool]
    modes: dict[str, bool]
    groups: list[list[list[str | int]]]
    computed: dict[str, Tensor]
    unmade: list[str]
    """The modules and the hooks' tensors that differ, and that only the code which made them can make."""


class Structure:
    """Compares the model and the optimizers with their `initial` layout, and restores a saved one."""

    def __init__(self, run: Run, initial: Layout) -> None:
        self._run = run
        if not initial.modes[""]:  # training begins with `model.train()`
            initial = initial._replace(modes=dict.fromkeys(initial.modes, True))
        self._initial = self._plain(initial)

    def _plain(self, layout: Layout) -> Layout:
        """The layout under the names that the model has without wrappers."""

        def key(name: Any) -> Any:
            return plain_key(self._run.model, name) if isinstance(name, str) else name

        named: list[Any] = [{key(name): value for name, value in each.items()} for each in layout[:4]]
        modules, modes, tensors, flags = named
        tensors = {name: entry | {"tied_to": key(entry.get("tied_to"))} for name, entry in tensors.items()}
        groups = [[list(map(key, group)) for group in each] for each in layout.groups]
        return Layout(modules, modes, tensors, flags, groups, layout.outside)

    def _now(self) -> Layout:
        return self._plain(Layout.of(self._run.model, self._run.optimizers, self._initial.outside))

    def _modules(self) -> dict[str, nn.Module]:
        model = self._run.model
        return {plain_key(model, path): each for path, each in model.named_modules(remove_duplicate=False)}

    def parameters(self) -> dict[str, nn.Parameter]:
        model = self._run.model
        return {plain_key(model, name): each for name, each in model.named_parameters(remove_duplicate=False)}

    def outside(self) -> list[Tensor]:
        """The parameters that the optimizers hold, or have held, and that are not the model's."""
        return self._now().outside

    def groups(self) -> list[list[list[str | int]]]:
        """For each optimizer and group, the parameters' names, or their places in `outside`."""
        return self._now().groups

    def state_dict(self) -> dict[str, Any]:
        now, initial, modules = self._now(), self._initial, self._modules()
        tensors = _changes(initial.tensors, now.tensors)
        computed = {name: _computed(modules, name) for name in [*tensors, *_pruned(now.tensors)]}
        return {
            "requires_grad": {
                n: on for n, on in now.requires_grad.items() if on != initial.requires_grad.get(n)
            },
            "groups": [
                {number: group for number, group in enumerate(each) if [group] != first[number : number + 1]}
                for each, first in zip(now.groups, initial.groups, strict=True)
            ],
            "group_counts": [
                None if len(each) == len(first) else len(each)
                for each, first in zip(now.groups, initial.groups, strict=True)
            ],
            "tensors": tensors,
            "computed": {name: value.detach() for name, value in computed.items() if value is not None},
            "modules": _changes(initial.modules, now.modules),
            "modes": {path: on for path, on in now.modes.items() if on != initial.modes.get(path)},
        }

    def plan(self, saved: dict[str, Any]) -> Plan:
        """What it takes to restore `saved`. An engine that has trained also has its own changes undone."""
        now, modules = self._now(), self._modules()
        base = self._initial if self._run.global_train_step else now
        classes = _changes(now.modules, base.modules | saved["modules"])
        tensors = _changes(now.tensors, base.tensors | saved["tensors"])
        pruned = {*_pruned(now.tensors), *_pruned(now.tensors | tensors)}
        hooked = [
            name
            for name in tensors
            if name not in pruned and (name in saved["computed"]) != (_computed(modules, name) is not None)
        ]
        possible = modules.keys() - classes.keys()
        return Plan(
            tensors={n: e for n, e in tensors.items() if n not in hooked and _split(n)[0] in possible},
            requires_grad=base.requires_grad | saved["requires_grad"],
            modes=(base.modes if base.modes[""] else {}) | saved["modes"],
            groups=[
                [changed.get(n, first[n] if n < len(first) else []) for n in range(count or len(first))]
                for first, changed, count in zip(
                    base.groups, saved["groups"], saved["group_counts"], strict=False
                )
            ],
            computed=saved["computed"],
            unmade=[*classes, *hooked],
        )

    def origins(self, plan: Plan) -> list[list[int | None]]:
        """For each group of the plan, the recipe's group that it was at the start, if it was one."""
        origins = []
        for groups, first in zip(plan.groups, self._initial.groups, strict=False):
            numbers = {member: number for number, group in enumerate(first) for member in group}
            found = [next((numbers[each] for each in group if each in numbers), None) for group in groups]
            free = set(range(len(first))) - set(found)  # pruning renames a group's parameters
            origins.append([n if origin is None and n in free else origin for n, origin in enumerate(found)])
        return origins

    def load_model(self, plan: Plan) -> None:
        """Give the model the plan's modes, pruning, tensors, ties and flags. The values come afterwards."""
        modules, model = self._modules(), self._run.model
        if not model.training:
            model.train()
        set_modes({module: plan.modes.get(path, module.training) for path, module in modules.items()})
        tensors = self._now().tensors
        before, after = _pruned(tensors), _pruned(tensors | plan.tensors)
        for name in [*before, *after]:
            path, attribute = _split(name)
            # A module that is shared comes once for each of its names.
            if path in modules and hasattr(modules[path], f"{attribute}_mask") != (name in after):
                change: Any = prune.identity if name in after else prune.remove
                change(modules[path], attribute)
        tensors = self._now().tensors
        for name, entry in plan.tensors.items():
            if entry != tensors.get(name):
                self._remake(modules[_split(name)[0]], name, tensors.get(name), entry)
        parameters = self.parameters()
        for name, entry in plan.tensors.items():
            if entry and entry["tied_to"] not in (None, name):
                setattr(modules[_split(name)[0]], _split(name)[1], parameters[entry["tied_to"]])
        for name in plan.requires_grad.keys() & parameters.keys():
            parameters[name].requires_grad = plan.requires_grad[name]
        for name, value in plan.computed.items():  # further pruning goes by the last forward pass's weights
            if _computed(modules, name) is not None:
                setattr(modules[_split(name)[0]], _split(name)[1], value.to(self._run.device))
        if plan.unmade:
            log.warning("training had replaced the modules %s. %s", listing(plan.unmade, most=5), REMEDY)

    def _remake(
        self, module: nn.Module, name: str, now: dict[str, Any] | None, entry: dict[str, Any] | None
    ) -> None:
        """Give the module a tensor of that kind, shape and dtype, for the state dict to fill."""
        attribute = _split(name)[1]
        if "lazy" in (now and now["shape"], entry and entry["shape"]):
            return  # loading gives a lazy one its shape
        if entry is None:
            if now and now["kind"] == "parameter":
                setattr(module, attribute, None)
            elif hasattr(module, attribute):
                delattr(module, attribute)
            return
        value: Any = None
        if entry["shape"] is not None:
            value = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]), device=self._run.device)
        if now and now["kind"] == entry["kind"] == "buffer":
            setattr(module, attribute, value)
        elif now and now["tied_to"] == name == entry["tied_to"]:  # optimizers and plugins hold this very one
            parameter = getattr(module, attribute)
            parameter.grad, parameter.data = None, value
        else:
            if hasattr(module, attribute):
                delattr(module, attribute)
            if entry["kind"] == "buffer":
                module.register_buffer(attribute, value)
            else:
                module.register_parameter(attribute, nn.Parameter(value, requires_grad=False))

    def load_groups(self, plan: Plan, extras: list[Tensor]) -> list[Tensor]:
        """Give the optimizers the plan's groups. Returns the outside parameter for each of `extras`."""
        outside = self.outside()[: len(extras)]
        if lost := extras[len(outside) :]:
            log.warning(
                "the optimizers held %d parameters that are neither the model's nor the recipe's, and that "
                "get no gradient from here on. That is harmless if the model had replaced them; else the "
                "plugin that added them has to do so again in its load_state_dict",
                len(lost),
            )
            outside += [nn.Parameter(torch.empty_like(each, device=self._run.device)) for each in lost]
        members: dict[Any, Tensor] = dict([*self.parameters().items(), *enumerate(outside)])
        for optimizer, groups in zip(self._run.optimizers, plan.groups, strict=True):
            present = optimizer.param_groups  # loading the optimizer's state brings each group's options
            present[:] = [present[n] if n < len(present) else dict(present[0]) for n in range(len(groups))]
            for group, names in zip(present, groups, strict=True):
                group["params"] = [members[name] for name in names]
        return outside


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """The entries of `after` that differ, and None for those that are gone."""
    return {name: after.get(name) for name in after | before if after.get(name) != before.get(name)}


def _split(name: str) -> tuple[str, str]:
    path, _, attribute = name.rpartition(".")
    return path, attribute


def _pruned(tensors: dict[str, Any]) -> list[str]:
    """The names that `torch.nn.utils.prune` has turned into a parameter and a mask."""
    names = [name.removesuffix("_orig") for name in tensors if name.endswith("_orig") and tensors[name]]
    return [name for name in names if tensors.get(f"{name}_mask") and not tensors.get(name)]


def _computed(modules: dict[str, nn.Module], name: str) -> Tensor | None:
    """The weight of this name if a hook computes it, as pruning does, and leaves it in a plain attribute."""
    path, attribute = _split(name)
    value = vars(modules[path]).get(attribute) if path in modules else None
    return value if isinstance(value, Tensor) else None
