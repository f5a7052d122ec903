"""The plugin `freeze`: its options and hooks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Integral
from typing import ClassVar

from torch import nn

from hookloop import EngineError, Event, Run, Step, hookimpl

log = logging.getLogger("hookloop.freeze")


@dataclass(eq=False)
class Freeze:
    """Keeps modules frozen and in eval mode, for the first epochs or updates, or for good."""

    name: ClassVar[str] = "freeze"

    modules: str | Sequence[str] = field(
        metadata={"help": "Patterns of the names of modules or parameters, such as encoder.layers.[0-5]."}
    )
    epochs: int | None = field(default=None, metadata={"help": "Thaw them after so many epochs."})
    updates: int | None = field(default=None, metadata={"help": "Thaw them after so many updates."})

    def __post_init__(self) -> None:
        patterns = self.modules if isinstance(self.modules, list | tuple) else [self.modules]
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"modules must be a name pattern or a list of them, not {self.modules!r}")
        self._patterns = [str(pattern).removesuffix(".") for pattern in patterns]
        for option, value in ("epochs", self.epochs), ("updates", self.updates):
            if value is not None and (
                isinstance(value, bool) or not isinstance(value, Integral) or value < 0
            ):
                raise ValueError(f"{option} must be a whole number of at least 0, not {value!r}")
        if self.epochs is not None and self.updates is not None:
            raise ValueError("epochs and updates both say when to thaw; give one of them")

    @hookimpl
    def setup(self, run: Run) -> None:
        modules, parameters = _matches(run.model, self._patterns)
        self._modules = modules
        self._parameters = [each for each in parameters if each.requires_grad]  # the others never thaw
        self._in_eval_mode: list[nn.Module] = []
        held = {
            p for optimizer in run.optimizers for group in optimizer.param_groups for p in group["params"]
        }
        if self._parameters and not any(each.requires_grad for each in held.difference(self._parameters)):
            raise EngineError(f"freeze.modules is {self.modules!r}, which leaves no parameter to train")
        # Frozen from the start, so that `checkpoints.frozen=false` leaves them out until they thaw.
        self._set_frozen(True)
        self._arrived_in_eval_mode = not run.model.training

    @hookimpl
    def pre_train(self, run: Run) -> None:
        if self._arrived_in_eval_mode and not run.global_train_step:
            # The engine has left the frozen parts in eval mode, and they would thaw in it.
            own = set(self._parameters)
            for module in run.model.modules():
                inside = set(module.parameters())
                if not own.isdisjoint(inside) and not any(each.requires_grad for each in inside):
                    module.train()
        # `run.epoch` may be over already. If it has thawed them, the checkpoint has brought that back.
        has_thawed = bool(self._parameters) and all(each.requires_grad for each in self._parameters)
        self._set_frozen(self._is_frozen_in(run, run.epoch + has_thawed))

    @hookimpl(tryfirst=True)
    def pre_step(self, run: Run, step: Step) -> None:
        """Eval mode lasts for one window. So no checkpoint holds it, and a resume may drop the plugin."""
        if step.mode == "train":
            self._follow(run, run.epoch)
            if self._frozen and not self._in_eval_mode:
                self._in_eval_mode = [module for module in self._modules if module.training]
                for module in self._in_eval_mode:
                    module.training = False

    @hookimpl(tryfirst=True)
    def report(self, run: Run, event: Event) -> None:
        """Thaw between two windows, since a rank that has run out of data gets no `pre_step`."""
        if event.mode != "train":
            return
        while self._in_eval_mode:
            self._in_eval_mode.pop().training = True
        is_cut_short = run.updates == run.recipe.max_updates
        if event.kind in ("step", "epoch"):
            self._follow(run, run.epoch + (event.kind == "epoch" and not is_cut_short))

    def _is_frozen_in(self, run: Run, epoch: int) -> bool:
        if self.epochs is not None:
            return epoch <= self.epochs
        return self.updates is None or run.updates < self.updates

    def _follow(self, run: Run, epoch: int) -> None:
        if (frozen := self._is_frozen_in(run, epoch)) != self._frozen:
            self._set_frozen(frozen)
            if not frozen and run.rank == 0:
                log.info("freeze: %s thawed after update %d", ", ".join(self._patterns), run.updates)

    def _set_frozen(self, frozen: bool) -> None:
        self._frozen = frozen
        for parameter in self._parameters:
            parameter.requires_grad = not frozen


def _matches(model: nn.Module, patterns: list[str]) -> tuple[list[nn.Module], list[nn.Parameter]]:
    """All modules and parameters that the patterns name, or that lie within a module that they name."""
    named = [*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)]
    parts = {name.replace("_orig_mod.", ""): part for name, part in named if name}
    found: list[object] = []
    for pattern in patterns:
        matching = [part for name, part in parts.items() if fnmatchcase(name, pattern)]
        if not matching:
            top = ", ".join([name for name in parts if "." not in name][:10])
            raise EngineError(f"freeze.modules has {pattern!r}, which matches nothing; the model has {top}")
        found += matching
    modules = [inner for part in found if isinstance(part, nn.Module) for inner in part.modules()]
    parameters = [part for part in found if isinstance(part, nn.Parameter)]
    parameters += [each for module in modules for each in module.parameters(recurse=False)]
    return list(dict.fromkeys(modules)), list(dict.fromkeys(parameters))
