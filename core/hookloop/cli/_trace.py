"""`--trace`: the time spent in each plugin's hooks, and in loading data, evaluation, scoring and saving."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ._console import logger

Function = Callable[..., Any]


@dataclasses.dataclass
class _Row:
    """The calls of one function: a hook's implementation, a gradient transform or a part of the engine."""

    place: str
    plugin: str
    calls: int = 0
    seconds: float = 0.0

    def timed(self, function: Function, *args: Any) -> Any:
        began = time.perf_counter()
        try:
            return function(*args)
        finally:
            self.seconds += time.perf_counter() - began

    def stretches(self, turns: Generator[Any, None, Any]) -> Generator[Any, None, Any]:
        """Time a step function up to each `yield`, and not the updates between."""
        with contextlib.closing(turns):
            while True:
                try:
                    turn = self.timed(next, turns)
                except StopIteration as end:
                    return end.value
                yield turn

    def around(self, wrapper: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Time a wrapper's two halves, and not what it wraps."""
        self.timed(next, wrapper)
        try:
            resume = functools.partial(wrapper.send, (yield))
        except BaseException as error:
            resume = functools.partial(wrapper.throw, error)
        try:
            self.timed(resume)
        except StopIteration as end:
            return end.value
        yield  # a second yield is a mistake that pluggy reports


@dataclasses.dataclass
class _Context:
    """A plugin's context manager, whose entry and exit are timed."""

    row: _Row
    inner: Any

    def __enter__(self) -> Any:
        return self.row.timed(self.inner.__enter__)

    def __exit__(self, *error: object) -> Any:
        return self.row.timed(self.inner.__exit__, *error)


class Timings:
    """Times every function that the engine shows to its `trace`, and logs the table at the end."""

    def __init__(self) -> None:
        self._rows: list[_Row] = []  # in the order of their first calls

    def __call__(self, place: str, plugin: str, function: Function) -> Function:
        """The engine's `trace`."""
        row = _Row(place, plugin)

        def call(*args: Any) -> Any:
            if not row.calls:
                self._rows.append(row)
                logger.info("trace: first call of %s in %s", plugin, place)
            row.calls += 1
            result = row.timed(function, *args)
            if place.endswith("(wrapper)"):
                return row.around(result)
            if place == "step function" and isinstance(result, Generator):
                return row.stretches(result)
            return _Context(row, result) if place == "run_ctx" and hasattr(result, "__enter__") else result

        return call

    @contextlib.contextmanager
    def reported(self) -> Iterator[Timings]:
        try:
            yield self
        finally:
            lines = [f"{'place':26} {'owner':26} {'calls':>8} {'total ms':>10} {'ms a call':>10}"] + [
                f"{row.place:26} {row.plugin:26} {row.calls:8} {row.seconds * 1e3:10.2f} "
                f"{row.seconds * 1e3 / row.calls:10.4f}"
                for row in self._rows
            ]
            logger.info("trace, in the order of first calls:\n%s", "\n".join(lines))
