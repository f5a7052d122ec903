"""The work of `engine run`: building the engine, keeping the run's record, and training."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from .. import Engine
from . import _config, _dry_run, _run_config
from ._branching import Branch, drop_per_run_options
from ._build import Build
from ._config import Config
from ._console import hear_all_ranks, logger, world_size
from ._core_torch import RECIPE_SETTINGS, join_ranks, make_branch, selection
from ._log_file import LogFile
from ._output import writing
from ._signals import Stop
from ._starts import Start
from ._trace import Timings


class Training:
    """One start of a run. `program` has the words that start the command again."""

    def __init__(self, config: Config, stop: Stop, log_file: LogFile, program: list[str]) -> None:
        self._config, self._stop, self._log_file, self._program = config, stop, log_file, program
        self._ranks = join_ranks(config.device)
        stop.patient = world_size() > 1  # ranks that have joined each other have to end together

    def run(self, runs: Path, branch: Branch | None, reopen: bool) -> None:
        """Train, and exit with the status of a signal if one has stopped the run. New runs go into `runs`."""
        config, context = self._config, click.get_current_context()
        run_dir = config.run_dir = config.run_dir or _new_run_dir(runs, config, self._ranks)
        start = Start(config.recipe, [*self._program, *context.meta.get("hookloop.arguments", ())], run_dir)
        with _built(config, branch) as (build, trace):
            if branch:
                trackers = [
                    plugin.name for plugin in build.recipe.plugins if getattr(plugin, "tracker", False)
                ]
                self._ranks.on_first(lambda: make_branch(*branch, run_dir, without=trackers))
            engine = build.engine(run_dir=run_dir, checkpoints=build.checkpoints, trace=trace)
            with engine.open(reopen=reopen):  # a recipe that is refused leaves no directory behind
                logger.info("run directory: %s", run_dir)
                self._stop.attach(engine.run)
                with self._recording(engine, build.config, start, branch):
                    history = engine.train()
        if history and engine.done and "progress" not in [plugin.name for plugin in build.recipe.plugins]:
            logger.info("%s", ", ".join(f"{key} {value:.5g}" for key, value in history[-1].items()))
        self._exit_if_stopped(engine, run_dir)

    def _recording(
        self, engine: Engine, config: Config, start: Start, branch: Branch | None
    ) -> contextlib.AbstractContextManager[None]:
        """Report what has changed, and begin this start's record. A finished run's files stay as they are."""
        run, trains = engine.run, not engine.done
        assert run.run_dir
        if trains:
            self._log_file.open(run.run_dir)
        if run.rank == 0:
            if earlier := _run_config.saved(branch.source if branch else run.run_dir):
                _run_config.report_changes(earlier, config, reported=RECIPE_SETTINGS)
            if trains or branch:
                _run_config.write(config, run.run_dir)
            start.report_changed_recipe(run, branch.source if branch else run.run_dir)
        hear_all_ranks()
        return (
            start.recording(engine, self._stop.reason)
            if run.rank == 0 and trains
            else contextlib.nullcontext()
        )

    def _exit_if_stopped(self, engine: Engine, run_dir: Path) -> None:
        reasons = self._ranks.gather((self._stop.signal, self._stop.timed_out and not engine.done))
        number = next((number for number, _ in reasons if number), None)
        if not number and not any(late for _, late in reasons):
            return
        if not engine.done:
            why = signal.Signals(number).name if number else "the time limit"
            command = shlex.join([*self._program, "run", "--run-dir", str(run_dir)])
            logger.info("stopped by %s at step %d. To go on:\n%s", why, engine.run.global_train_step, command)
        self._ranks.gather(None)  # torchrun ends all ranks as soon as one exits like this
        click.get_current_context().exit(128 + (number or signal.SIGTERM))


def dry_run(config: Config, branch: Branch | None) -> None:
    ranks = join_ranks(config.device)
    with _built(config, branch) as (build, trace):
        run_dir = branch.source if branch else config.run_dir
        if build.recipe.init and run_dir and ranks.on_first(lambda: selection.replaces_weights(run_dir)):
            build.recipe.init = None  # a resume would not need its files either
        _dry_run.show(build, trace)


@contextlib.contextmanager
def _built(config: Config, branch: Branch | None) -> Iterator[tuple[Build, Timings | None]]:
    drop_per_run_options(config)
    past = branch.source if branch else config.run_dir
    earlier = _run_config.saved(past) if past else None
    if earlier and earlier.seed == config.seed and "seed" in earlier.defaults:
        config.seed_is_given = False  # repeating the run's seed must not change its recipe's data in mid-run
    build = Build(config)
    _run_config.require_known_plugins(config.no_plugins, build.known_plugins, past)
    with Timings().reported() if config.trace else contextlib.nullcontext() as trace:
        yield build, trace


def _new_run_dir(runs: Path, config: Config, ranks: Any) -> Path:
    """A new directory under `runs`, on which all ranks agree."""
    name = "demo" if config.recipe == _config.DEMO else Path(_config.split(config.recipe)[0]).name
    fresh = runs / f"{name.removesuffix('.py')}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    # A restart by torchrun has to find the same one. Each launch has a folder that outlives its attempts.
    folders = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    note = folders[2] / "hookloop-run-dir" if folders[2:] and folders[1].name.startswith("attempt_") else None
    noted = os.fsdecode(note.read_bytes()) if note and note.exists() else None
    earlier, proposed = zip(*ranks.gather((noted, str(fresh))), strict=True)
    chosen = Path(next(filter(None, earlier), proposed[0]))
    if note and not noted and os.environ.get("LOCAL_RANK") == "0":
        with writing(note) as temporary:
            temporary.write_bytes(os.fsencode(chosen))
    return chosen
