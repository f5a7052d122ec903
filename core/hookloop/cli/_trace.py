"""`--trace`: which plugin ran in which hook, in order, and for how long."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Generator, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

import pluggy

from .._plugins.manager import HOOKS, Plugins
from ._console import logger

if TYPE_CHECKING:
    from .._engine import Engine

Function = Callable[..., Any]


@dataclasses.dataclass
class _Row:
    """One implementation of a hook, or one gradient transform."""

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
    row: _Row
    inner: Any

    def __enter__(self) -> Any:
        return self.row.timed(self.inner.__enter__)

    def __exit__(self, *error: object) -> Any:
        return self.row.timed(self.inner.__exit__, *error)


class Trace:
    def __init__(self) -> None:
        self._rows: list[_Row] = []  # in the order of their first calls

    def engine(self, make: Callable[[], Engine]) -> Engine:
        """Make an engine whose plugins are timed. Its constructor already fires hooks."""
        register = Plugins._register

        def register_timed(plugins: Plugins, declined: Collection[object]) -> pluggy.PluginManager:
            manager = register(plugins, declined)
            for hook in HOOKS:
                for impl in getattr(manager.hook, hook).get_hookimpls():
                    wraps = impl.wrapper or impl.hookwrapper
                    place = f"{hook} (wrapper)" if wraps else hook
                    impl.function = self._timed(impl.function, place, impl.plugin_name, wraps)
            return manager

        with mock.patch.object(Plugins, "_register", register_timed):
            engine = make()
        for transform in engine._plugins.transforms:
            transform.function = self._timed(
                transform.function, f"Stage.{transform.stage.name}", transform.plugin
            )
        return engine

    def _timed(self, function: Function, place: str, plugin: str, wraps: bool = False) -> Function:
        row = _Row(place, plugin)

        def call(*args: Any) -> Any:
            if not row.calls:
                self._rows.append(row)
                logger.info("trace: first call of %s in %s", plugin, place)
            row.calls += 1
            result = row.timed(function, *args)
            if wraps:
                return row.around(result)
            return _Context(row, result) if place == "run_ctx" and hasattr(result, "__enter__") else result

        return call

    @contextlib.contextmanager
    def reported(self) -> Iterator[Trace]:
        try:
            yield self
        finally:
            lines = [f"{'hook':26} {'plugin':26} {'calls':>8} {'total ms':>10} {'ms a call':>10}"] + [
                f"{row.place:26} {row.plugin:26} {row.calls:8} {row.seconds * 1e3:10.2f} "
                f"{row.seconds * 1e3 / row.calls:10.4f}"
                for row in self._rows
            ]
            logger.info("trace, in the order of first calls:\n%s", "\n".join(lines))
