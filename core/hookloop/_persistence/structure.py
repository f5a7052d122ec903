"""What training changes about a model and its optimizers that their state dicts do not bring back.

Only changes made since the engine was built are kept, so that an edit of the recipe still shows.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .._api.run import Run
from .._base.buffers import Slot, slots
from .._base.layout import Layout
from .._base.state_dicts import plain_key


class Structure:
    def __init__(self, run: Run, initial: Layout) -> None:
        self._run = run
        self._flags = {plain_key(run.model, name): on for name, on in initial.requires_grad.items()}
        self._shapes = {plain_key(run.model, name): size for name, size in initial.buffer_shapes.items()}
        self._groups = initial.groups

    def _parameters(self) -> dict[str, nn.Parameter]:
        model = self._run.model
        return {plain_key(model, name): parameter for name, parameter in model.named_parameters()}

    def _buffers(self) -> dict[str, Slot]:
        model = self._run.model
        paths = {module: path for path, module in model.named_modules()}
        return {plain_key(model, f"{paths[s[0]]}.{s[1]}".lstrip(".")): s for s in slots(model)}

    def state_dict(self) -> dict[str, Any]:
        parameters, buffers = self._parameters(), self._buffers()
        names = {parameter: name for name, parameter in parameters.items()}
        flags = {name: parameter.requires_grad for name, parameter in parameters.items()}
        shapes = {name: _shape(getattr(*slot)) for name, slot in buffers.items()}
        return {
            "requires_grad": {name: on for name, on in flags.items() if on != self._flags.get(name, on)},
            "shapes": {name: size for name, size in shapes.items() if size != self._shapes.get(name, size)},
            "groups": [
                {
                    number: [names.get(parameter) for parameter in group["params"]]
                    for number, group in enumerate(optimizer.param_groups)
                    if number >= first
                }
                for optimizer, first in zip(self._run.optimizers, self._groups, strict=True)
            ],
        }

    def lacking_groups(self, saved: dict[str, Any]) -> list[list[list[str]]]:
        """For each optimizer, the names in the groups that training had added and that can be added again."""
        known = self._parameters().keys()
        return [
            [names for n, names in added.items() if n >= len(optimizer.param_groups) and known >= set(names)]
            for optimizer, added in zip(self._run.optimizers, saved["groups"], strict=True)
        ]

    def load_model(self, saved: dict[str, Any]) -> None:
        parameters, buffers = self._parameters(), self._buffers()
        for name, on in saved["requires_grad"].items():
            parameters[name].requires_grad_(on)
        for name, shape in saved["shapes"].items():
            if not nn.parameter.is_lazy(buffer := getattr(*buffers[name])):
                setattr(*buffers[name], buffer.new_empty(shape))

    def load_groups(self, saved: dict[str, Any]) -> None:
        parameters = self._parameters()
        for optimizer, groups in zip(self._run.optimizers, self.lacking_groups(saved), strict=True):
            named = "param_names" in optimizer.param_groups[0]
            for names in groups:
                optimizer.add_param_group(
                    {"params": [(name, parameters[name]) if named else parameters[name] for name in names]}
                )


def _shape(buffer: Tensor) -> list[int] | None:
    return None if nn.parameter.is_lazy(buffer) else list(buffer.shape)
