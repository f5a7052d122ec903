"""Everything needed to go on, as one dict of what each part saves. docs/checkpoints.md describes its keys."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from .._api.run import Run
from .._base.containers import listing
from .._base.errors import EngineError
from .._base.state_dicts import load_plain, misfits, plain_state
from .._base.weights_only import why_unsafe
from .._loop.seams import Stateful
from .._optim.gradients import parameters_of
from .checkpoints import FORMAT, check_format
from .parts import OptimizerStates, PluginStates
from .rank_states import RankStates
from .structure import Structure


@dataclass
class TrainingState:
    run: Run
    _: KW_ONLY
    structure: Structure
    optimizers: OptimizerStates
    plugins: PluginStates
    counters: Stateful
    position: Stateful
    ranks: RankStates

    def state_dict(self, *, collective: bool = False) -> dict[str, Any]:
        """Shares tensors with the run. If `collective`, all ranks call it together."""
        return {
            "format": FORMAT,
            "model": plain_state(self.run.model),
            "extra_parameters": [parameter.detach() for parameter in self._extra_parameters()],
            "structure": self.structure.state_dict(),
            **self.optimizers.state_dict(),
            "plugins": self.plugins.state_dict(),
            "counters": self.counters.state_dict(),
            "position": self.position.state_dict(),
            "world_size": self.run.world_size,
            "ranks": self.ranks.gather() if collective else self.ranks.state_dict(),
        }

    def gather_ranks(self) -> None:
        self.ranks.gather()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Refusals come first, so that they leave the engine as it was."""
        check_format(state, "the state")
        self.plugins.require_all(state["plugins"])
        self._require_fit(state)
        optimizers = self.optimizers.reconciled(state)

        self._load_model(state)
        self.structure.load_groups(state["structure"])
        for parameter, value in zip(self._extra_parameters(), state["extra_parameters"], strict=True):
            parameter.detach().copy_(value)
        self.optimizers.load_state_dict(optimizers)
        self.plugins.load_state_dict(state["plugins"])
        self.counters.load_state_dict(state["counters"])
        self.position.load_state_dict(state["position"])
        self.ranks.load_state_dict(state["ranks"], state["world_size"])

    def load_for_inference(self, state: dict[str, Any]) -> None:
        self._require_fit(state)
        self._load_model(state)
        self.plugins.load_state_dict(state["plugins"])
        self.counters.load_state_dict(state["counters"])

    def _load_model(self, state: dict[str, Any]) -> None:
        self.structure.load_model(state["structure"])
        load_plain(self.run.model, state["model"])

    def _extra_parameters(self) -> list[Any]:
        """What the optimizers train outside the model: a loss's temperature, say."""
        inside = set(self.run.model.parameters())
        return [parameter for parameter in parameters_of(self.run.optimizers) if parameter not in inside]

    def _require_fit(self, state: dict[str, Any]) -> None:
        own, saved = plain_state(self.run.model), state["model"]
        problems = misfits({key: own[key] for key in own if key not in state["structure"]["shapes"]}, saved)
        if lacking := sorted(own.keys() - saved.keys()):
            problems.append(f"it lacks {listing(lacking, most=5)}")
        if surplus := sorted(saved.keys() - own.keys()):
            problems.append(f"the model lacks {listing(surplus, most=5)}")
        if problems:
            raise EngineError(
                f"the checkpoint does not fit the model: {'; '.join(problems[:5])}. "
                "load_weights starts a new run from a part of it"
            )


def require_safe(state: dict[str, Any]) -> None:
    """Refuse a checkpoint that `weights_only=True` would not load, naming the part to blame."""
    if not why_unsafe(state):
        return
    parts = {f"plugin {name!r}": part for name, part in state["plugins"].items()}
    for name, part in (parts | {f"the {key}": part for key, part in state.items()}).items():
        if problem := why_unsafe(part):
            raise EngineError(
                f"cannot save the state of {name}, as it would not load with weights_only=True: {problem}. "
                "Use tensors, numbers, strings, None, lists, tuples and dicts"
            )
