"""The whole state of training as one dict. Its keys are in docs/checkpoint-format.md."""

from __future__ import annotations

import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor, nn

from .._api.run import Run
from .._api.run_state import Requests
from .._base.containers import listing, map_tensors
from .._base.errors import EngineError
from .._base.modes import enter_train_mode, restoring_modes
from .._base.shards import is_sharded, local_shard, taking_whole_tensors, whole
from .._base.state_dicts import load_plain, misfits, on_cpu, plain_state
from .._base.weights_only import why_unsafe
from .._inference.scored_weights import ScoredWeights
from .._loop.seams import Stateful
from .._optim.gradients import parameters_of
from .._optim.modes import has_modes
from .frozen import require_same, thawed_averages
from .matching import in_present_order
from .optimizers import OptimizerStates
from .parts import PluginStates
from .rank_states import RankStates
from .shard_files import Rows, as_rows
from .structure import REMEDY, Plan, Structure
from .upgrade import FORMAT, upgrade


@dataclass
class TrainingState:
    """Collects the state of an engine's parts, and hands a saved state back to them."""

    run: Run
    _: KW_ONLY
    requests: Requests
    structure: Structure
    optimizers: OptimizerStates
    plugins: PluginStates
    counters: Stateful
    position: Stateful
    feed: Stateful
    ranks: RankStates
    scored: ScoredWeights

    def state_dict(self) -> dict[str, Any]:
        """The state. Its tensors are the run's own, and not copies."""
        return {
            "format": FORMAT,
            **self._weights(),
            "scored": None,
            "scored_extra_parameters": None,
            "scored_by": [],
            "frozen": {},
            "structure": self.structure.state_dict(),
            **self.optimizers.state_dict(),
            **self.plugins.state_dict(),
            "counters": self.counters.state_dict(),
            "position": self.position.state_dict(),
            "feed": self.feed.state_dict(),
            "finished": self.run.finished,
            "in_loop": False,
            "world_size": self.run.world_size,
            "ranks": self.ranks.state_dict(),
        }

    def whole_state_dict(self) -> dict[str, Any]:
        """The state with sharded tensors made whole, in host memory. Sharded ranks call this together."""
        if not any(map(is_sharded, self.run.model.parameters())):
            return self.state_dict()
        self.ranks.gather()
        return map_tensors(lambda each: whole(each).cpu() if is_sharded(each) else each, self.state_dict())

    def checkpoint(self) -> dict[str, Any]:
        """The state for a file, with every rank's part and the scored weights. All ranks call it together."""
        scored = None
        with self.scored.applied() as swapped:
            if swapped:
                scored = on_cpu(as_rows(self._weights(), copied=True), independent=True)
        self.ranks.gather()
        state: dict[str, Any] = self.state_dict() | {"in_loop": True}
        if scored:
            weights = state["model"]
            changed = {key for key, value in scored["model"].items() if not _same(value, weights.get(key))}
            changed = changed.union(*self.run.gather(changed))  # a weight may differ in one shard only
            state["scored"] = {key: value for key, value in scored["model"].items() if key in changed}
            state["scored_extra_parameters"] = scored["extra_parameters"]
            swaps = any(map(has_modes, self.run.optimizers))
            state["scored_by"] = self.plugins.swapping + ["the optimizer"] * swaps
        return state

    def _weights(self) -> dict[str, Any]:
        model = plain_state(self.run.model)
        for key in [key for key, value in model.items() if nn.parameter.is_lazy(value)]:
            del model[key]
        return {"model": model, "extra_parameters": [each.detach() for each in self.structure.outside()]}

    def require_savable(self) -> None:
        """Refuse at the start what the first save would."""
        try:
            state = self.state_dict()
        except Exception:  # a plugin may have no state to give before its first step
            return
        require_safe(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`. The checks come first, so that a refusal leaves the engine as it was."""
        state = in_present_order(upgrade(state), self.run.optimizer_names, self.structure.groups())
        self.plugins.require_all(state)
        plan = self._plan(state)
        optimizers = self.optimizers.prepare(state, plan)

        self.scored.leave()
        self.structure.load_model(plan)
        load_plain(self.run.model, state["model"])
        if not self.run.model.training and not state["in_loop"]:  # the caller's `eval()`, not training's
            enter_train_mode(self.run.model, parameters_of(self.run.optimizers))
        _fill(self.structure.load_groups(plan, state["extra_parameters"]), state["extra_parameters"])
        self.optimizers.load_state_dict(state, optimizers)
        with taking_whole_tensors(self.run.model):
            self.plugins.load_state_dict(state)
        self.counters.load_state_dict(state["counters"])
        self.feed.load_state_dict(state["feed"])
        self.position.load_state_dict(state["position"])
        self.requests.finished = state["finished"]
        self.ranks.load_state_dict(state["ranks"], state["world_size"])
        self.optimizers.report_new_rates(state, optimizers)

    def load_for_inference(self, state: dict[str, Any]) -> None:
        """Load the weights to use, as `choice.weights` gives them, with the plugins' state and counters."""
        state = in_present_order(state, self.run.optimizer_names, self.structure.groups())
        plan = self._plan(state)
        weights = copy.copy(state["model"])
        weights.update(thawed_averages(plain_state(self.run.model), state["frozen"]))
        self.scored.leave()
        with restoring_modes(self.run.model):
            self.structure.load_model(plan)
            load_plain(self.run.model, weights)
        _fill(self.structure.outside(), state["extra_parameters"])
        with taking_whole_tensors(self.run.model):
            self.plugins.load_state_dict(state)
        self.counters.load_state_dict(state["counters"])
        self.feed.load_state_dict(state["feed"])

    def _plan(self, state: dict[str, Any]) -> Plan:
        plan = self.structure.plan(state["structure"])
        if plan.unmade or len(state["extra_parameters"]) > len(self.structure.outside()):
            self.plugins.load_early(state)
            plan = self.structure.plan(state["structure"])
        self._require_fit(state, plan)
        return plan

    def _require_fit(self, state: dict[str, Any], plan: Plan) -> None:
        everything, frozen = plain_state(self.run.model), state["frozen"]
        own = {key: value for key, value in everything.items() if key not in plan.tensors}
        saved = state["model"].keys() - plan.tensors.keys() | frozen.keys()
        problems = misfits(own, state["model"])
        problems += misfits(_numbered(self.structure.outside()), _numbered(state["extra_parameters"]))
        if lacking := sorted(key for key in own.keys() - saved if not nn.parameter.is_lazy(own[key])):
            problems.append(f"it lacks {listing(lacking, most=5)}")
        if surplus := sorted(saved - own.keys()):
            problems.append(f"the model lacks {listing(surplus, most=5)}")
        if problems:
            remedy = "load_weights starts a new run from a part of it"
            if plan.unmade:
                remedy = f"Training has changed {listing(plan.unmade, most=5)}. {REMEDY}"
            raise EngineError(f"the checkpoint does not fit the model: {'; '.join(problems[:5])}. {remedy}")
        require_same(everything, frozen)


def _numbered(extras: list[Tensor]) -> dict[str, Tensor]:
    return {f"parameter {number} outside the model": each for number, each in enumerate(extras, 1)}


def _fill(parameters: list[Tensor], values: list[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=False):
        parameter.detach().copy_(value)


def _same(scored: Any, trained: Any) -> bool:
    """Whether an entry of the scored state dict equals the trained one, and so need not be saved twice."""
    if isinstance(scored, Rows):
        scored, trained = scored.values, local_shard(trained)[0]
    if not isinstance(scored, Tensor) or not isinstance(trained, Tensor):
        return not isinstance(scored, Tensor)  # a module's extra state is no weight
    if type(scored) is type(trained) and hasattr(scored, "__tensor_flatten__"):  # a quantized weight
        return all(
            _same(getattr(scored, each), getattr(trained, each)) for each in scored.__tensor_flatten__()[0]
        )
    return not scored.is_sparse and scored.dtype == trained.dtype and scored.equal(trained.cpu())


def without_history(state: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Split off the history: plain numbers that never change, and are too many to check at each save."""
    position = copy.copy(state["position"])
    history, position["history"] = list(position["history"]), position["history"][-1:]
    return state | {"position": position}, history


def require_safe(state: dict[str, Any]) -> None:
    """Refuse a checkpoint that `weights_only=True` would not load, naming the part to blame."""
    state = without_history(state)[0]
    if not why_unsafe(state):
        return
    parts = {f"plugin {name!r}": part for name, part in state["plugins"].items()}
    parts |= {f"the model's {key!r}": part for key, part in state["model"].items()}
    for name, part in (parts | {f"the {key}": part for key, part in state.items()}).items():
        if problem := why_unsafe(part):
            raise EngineError(
                f"cannot save the state of {name}, as it would not load with weights_only=True: {problem}. "
                "Use tensors, numbers, strings, None, lists, tuples and dicts"
            )
