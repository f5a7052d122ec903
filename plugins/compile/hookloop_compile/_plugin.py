"""The plugin: its options and hooks."""

import difflib
import functools
import inspect
import logging
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch

from hookloop import EngineError, Event, Run, hookimpl

from ._cudagraphs import StepMarks, copied
from ._forwards import CompiledForwards

log = logging.getLogger("hookloop.compile")

# Torch stops compiling at eight. Kernels for small and large batches, in training and evaluation, need more.
_GRAPHS = 32


@dataclass(kw_only=True, eq=False)
class Compile:
    """Runs the model, or the whole step function, through torch.compile. Hooks stay outside the graph."""

    name: ClassVar[str] = "compile"

    target: Literal["model", "step"] = field(
        default="model",
        metadata={"help": "what to compile: the model's forward, or the recipe's step and forward functions"},
    )
    backend: str | Callable[..., Any] = field(
        default="inductor", metadata={"help": "torch.compile's backend"}
    )
    mode: str | None = field(default=None, metadata={"help": "the backend's mode, such as max-autotune"})
    dynamic: bool | Literal["auto"] = field(
        default=True,
        metadata={
            "help": "true: one graph for all shapes; auto: fixed shapes until one changes; "
            "false: a graph for each shape"
        },
    )
    fullgraph: bool = field(default=False, metadata={"help": "fail where the graph would have to be split"})
    overlap: bool = field(
        default=True,
        metadata={"help": "with several ranks, cut the graph so that the all-reduce overlaps with backward"},
    )

    def __post_init__(self) -> None:
        if self.target not in ("model", "step"):
            raise ValueError(f"compile: target must be 'model' or 'step', not {self.target!r}")
        if not isinstance(self.dynamic, bool) and self.dynamic != "auto":
            raise ValueError(f"compile: dynamic must be true, false or 'auto', not {self.dynamic!r}")
        for option in ("fullgraph", "overlap"):
            if not isinstance(getattr(self, option), bool):
                raise TypeError(f"compile: {option} must be true or false, not {getattr(self, option)!r}")
        if not callable(self.backend):
            _check_backend(self.backend)

    @hookimpl
    def setup(self, run: Run) -> None:
        from . import _torch_private  # noqa: PLC0415 (it takes seconds, which `engine plugins` is spared)

        self._settings: dict[str, Any] = {"mode": self.mode}
        if self.backend == "inductor":
            if run.device.type == "cpu":
                _torch_private.require_cpp_compiler()
            self._settings = {"options": _torch_private.options(self.mode, dynamic=bool(self.dynamic))}
        self._splits = self.overlap and run.world_size > 1
        self._replays = _torch_private.uses_cuda_graphs(self.backend, self.mode)
        self._marks, self._in_window = StepMarks(), False
        self._takes_turns = inspect.isgeneratorfunction(run.recipe.step)
        if self._takes_turns and self.target == "step":
            raise EngineError("compile: torch cannot compile a step that yields; set compile.target=model")
        if not self._replays:
            run.decline(self.pre_step)
            run.decline(self.end_window)
        if self.target == "model":
            self._forwards = CompiledForwards(run.model, self._compile)
            self._called, self._warned = False, run.rank > 0
        else:
            run.recipe.step = self._compile(run.recipe.step)
            if run.recipe.forward is not None:
                run.recipe.forward = self._compile(run.recipe.forward)
            run.decline(self.run_ctx)
            run.decline(self.backward)
            run.decline(self.report)
        if run.rank == 0:
            backend = getattr(self.backend, "__name__", self.backend)
            log.info("compile: the %s goes through %s; the first steps will be slow", self.target, backend)

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        from ._torch_private import allowing_graphs  # noqa: PLC0415 (as in `setup`)

        def entry(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        # Torch counts graphs by code object. With a copy, other modules and engines use up none.
        entry.__code__ = entry.__code__.replace()
        dynamic = None if self.dynamic == "auto" else self.dynamic
        compiled = torch.compile(
            entry, backend=self.backend, dynamic=dynamic, fullgraph=self.fullgraph, **self._settings
        )

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._called = True
            with allowing_graphs(_GRAPHS if self.dynamic else 0):
                run = functools.partial(compiled, *args, **kwargs)
                outputs = self._run_split(run) if self._splits else run()
            return copied(outputs) if self._replays else outputs

        return call

    def _run_split(self, run: Callable[[], Any]) -> Any:
        from ._torch_private import is_backend_failure, splitting_at_buckets  # noqa: PLC0415 (as in `setup`)

        try:
            with splitting_at_buckets():
                return run()
        except Exception as error:
            if not is_backend_failure(error):
                raise
        self._splits = False
        outputs = run()
        log.warning(
            "compile: torch could not cut this graph, so the all-reduce waits for the end of backward; "
            "set compile.overlap=false to spare the attempt"
        )
        return outputs

    @hookimpl
    def pre_step(self, run: Run) -> None:
        # A step that is a generator still needs its activations while the window's other batches run.
        if not (self._takes_turns and self._in_window):
            self._marks.begin_step(run)
        self._in_window = True

    @hookimpl(specname="report")
    def end_window(self) -> None:
        self._in_window = False

    @hookimpl
    def run_ctx(self) -> AbstractContextManager[object]:
        return self._forwards.installed()

    @hookimpl(wrapper=True)
    def backward(self) -> Generator[None, object, object]:
        # Activation checkpointing runs the model again here, and needs the same kernels and dropout masks.
        with self._forwards.installed():
            return (yield)

    @hookimpl
    def report(self, event: Event) -> None:
        if not (self._called or self._warned) and any(
            key.rpartition("/")[2] == "loss" for key in event.metrics
        ):
            self._warned = True
            log.warning(
                "compile: the step function did not call the model itself, so nothing was compiled; "
                "set compile.target=step"
            )


def _check_backend(name: str) -> None:
    known = torch.compiler.list_backends(exclude_tags=())
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else "see torch.compiler.list_backends()"
        raise ValueError(f"compile: unknown backend {name!r}; {hint}")
