"""Everything needed to go on, as one dict. docs/checkpoints.md describes its keys."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from .._api.metrics import Sums
from .._base import rng
from .._base.containers import listing, map_tensors
from .._base.errors import EngineError
from .._base.state_dicts import load_plain, misfits, plain_state
from .._base.weights_only import as_plain, why_unsafe
from .._distributed.strategy import part_ways
from .._loop.epochs import Loop, Position
from .._optim.gradients import parameters_of
from . import settings
from .checkpoints import FORMAT, check_format
from .structure import Structure

log = logging.getLogger("hookloop")

_COUNTERS = ("epoch", "global_train_step", "updates", "skipped", "epoch_continuous")


class State:
    def __init__(self, loop: Loop, without: Collection[str]) -> None:
        self._loop, self._run, self._without = loop, loop.run, without
        self._settings = settings.snapshot(loop.run, loop.schedule.schedulers)
        self._structure = Structure(loop.run)
        self._streams: dict[str, Any] | None = None
        """The random streams of a run that is not training now."""
        self._others: dict[int, Any] = {}
        self._shared_streams = loop.run.world_size > 1

    def enter(self) -> None:
        """Training goes on: a loaded run gets its random streams back, and a new rank its own."""
        if self._streams is not None:
            rng.restore(self._streams, self._run.device)
        if self._shared_streams:
            part_ways(self._run)
        self._streams, self._others, self._shared_streams = None, {}, False

    def leave(self) -> None:
        """Training has ended well. From now on any one rank can give the whole state."""
        self._streams = rng.capture(self._run.device)
        if self._run.world_size > 1:
            self._others = dict(enumerate(self._loop.ranks.gather(self._own())))

    def _own(self) -> dict[str, Any]:
        return {
            "random": self._streams or rng.capture(self._run.device),
            "shared_streams": self._shared_streams,
            "data": self._loop.feed.state_dict(),
        }

    def save(self, *, everyone: bool = False) -> dict[str, Any]:
        """Shares tensors with the run. With `everyone`, all ranks must call it."""
        loop, run, own = self._loop, self._run, self._own()
        plugins = {name: plugin.state_dict() for name, plugin in self._stateful().items()}
        optimizers = [optimizer.state_dict() for optimizer in run.optimizers]
        for each in optimizers:
            each["param_groups"] = as_plain(each["param_groups"])
        return {
            "format": FORMAT,
            "model": plain_state(run.model),
            "extra_parameters": [parameter.detach() for parameter in self._extra_parameters()],
            "structure": self._structure.save(),
            "optimizers": optimizers,
            "schedulers": as_plain([s.state_dict() for s in loop.schedule.schedulers]),
            "plugins": {name: state for name, state in plugins.items() if not _is_empty(state)},
            "counters": as_plain({name: getattr(run, name) for name in _COUNTERS}),
            "position": vars(loop.position)
            | {
                "sums": loop.position.sums.plain(),
                "scheduled_updates": loop.schedule.stepped,
                "skips_in_a_row": loop.guard.skips_in_a_row,
            },
            "settings": self._settings,
            "world_size": run.world_size,
            "ranks": dict(enumerate(loop.ranks.gather(own))) if everyone else self._others | {run.rank: own},
        }

    def _extra_parameters(self) -> list[Any]:
        """What the optimizers train outside the model: a loss's temperature, say."""
        inside = set(self._run.model.parameters())
        return [parameter for parameter in parameters_of(self._run.optimizers) if parameter not in inside]

    def load(self, state: dict[str, Any]) -> None:
        """Refusals come first, so that they leave the engine as it was."""
        loop, run = self._loop, self._run
        check_format(state, "the state")
        if missing := sorted(state["plugins"].keys() - {*self._stateful(), *self._without}):
            raise EngineError(
                f"the checkpoint has the state of plugin {missing[0]!r}, which this run lacks; add it, "
                f"or drop its state with --no-plugin {missing[0]} (for an Engine, without=[{missing[0]!r}])"
            )
        self._require_fit(state)
        optimizers, schedulers = settings.reconcile(state, self._settings)
        self._require_groups(state)

        self._structure.load_model(state["structure"])
        self._structure.load_groups(state["structure"])
        load_plain(run.model, state["model"])
        for parameter, value in zip(self._extra_parameters(), state["extra_parameters"], strict=True):
            parameter.detach().copy_(value)
        for optimizer, saved in zip(run.optimizers, optimizers, strict=True):
            optimizer.load_state_dict(saved)
        for scheduler, saved in zip(loop.schedule.schedulers, schedulers, strict=True):
            scheduler.load_state_dict(saved)
        self._load_plugins(state)
        for name in _COUNTERS:
            if name != "epoch_continuous" or loop.schedule.has_progress or loop.plugins.pre_step:
                setattr(run, name, state["counters"][name])
        position = state["position"] | {"sums": Sums(state["position"]["sums"])}
        loop.schedule.stepped = position.pop("scheduled_updates")
        loop.guard.skips_in_a_row = position.pop("skips_in_a_row")
        loop.position = Position(**position)
        self._load_rank(state)

    def load_for_inference(self, state: dict[str, Any]) -> None:
        self._require_fit(state)
        self._structure.load_model(state["structure"])
        load_plain(self._run.model, state["model"])
        self._load_plugins(state)
        for name in _COUNTERS:
            setattr(self._run, name, state["counters"][name])

    def _stateful(self) -> dict[str, Any]:
        return {
            name: plugin
            for name, plugin in self._loop.plugins.plugins.items()
            if hasattr(plugin, "state_dict")
        }

    def _load_plugins(self, state: dict[str, Any]) -> None:
        for name, plugin in self._stateful().items():
            if name in state["plugins"]:
                try:
                    plugin.load_state_dict(state["plugins"][name])
                except Exception as error:
                    error.add_note(f"While plugin {name!r} loaded its saved state.")
                    raise

    def _require_fit(self, state: dict[str, Any]) -> None:
        own, saved = plain_state(self._run.model), state["model"]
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

    def _require_groups(self, state: dict[str, Any]) -> None:
        then = [[len(group["params"]) for group in each["param_groups"]] for each in state["optimizers"]]
        now = [[len(group["params"]) for group in each.param_groups] for each in self._run.optimizers]
        for sizes, groups in zip(now, self._structure.lacking_groups(state["structure"]), strict=True):
            sizes += map(len, groups)
        if then != now:
            raise EngineError(
                f"cannot resume: the optimizers' groups had {then} parameters, and now have {now}"
            )

    def _load_rank(self, state: dict[str, Any]) -> None:
        """This rank's random streams and position, if the ranks are those that saved them."""
        loop, run = self._loop, self._run
        ranks = map_tensors(Tensor.cpu, state["ranks"])  # `map_location` may have moved generators' states
        own = ranks.get(run.rank) if state["world_size"] == run.world_size else None
        if all(loop.ranks.gather(own is not None)) and own:
            self._streams, self._others = own["random"], ranks
            self._shared_streams = own["shared_streams"]
            loop.feed.load_state_dict(own["data"])
            if run.device.type not in own["random"] or (run.device.type == "cpu" and len(own["random"]) > 3):
                log.warning("the checkpoint comes from another kind of device, so the resume is not exact")
            elif run.device.type == "cuda" and any(map(_has_cudnn_dropout, run.model.modules())):
                log.warning("the resume is not exact: cuDNN does not give out the state of an RNN's dropout")
            return
        self._streams = next(iter(ranks.values()))["random"]
        self._others, self._shared_streams = {}, run.world_size > 1
        loop.feed.load_state_dict(None)
        lost = "the random streams"
        if loop.position.epoch in ("open", "cut") and not loop.finished:
            if loop.position.epoch == "cut":
                loop.position.history.pop()
            loop.position.epoch = "new"
            lost += f" and the position in the data, so epoch {run.epoch} starts again"
        log.warning(
            "the checkpoint has the state of %d ranks and this job has %d: weights, optimizers and counters "
            "are kept, but not %s",
            len(ranks),
            run.world_size,
            lost,
        )


def _has_cudnn_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.dropout > 0 and module.num_layers > 1


def _is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, dict) and not state)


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
