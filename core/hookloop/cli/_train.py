"""`engine run`."""

from __future__ import annotations

import contextlib
import math
import os
import secrets
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .._base.errors import suggest
from . import _config
from ._config import Config
from ._console import BadSetting, hear_all_ranks, logger, world_size
from ._job import Build, Job, settings_of, start, with_flags
from ._log_file import LogFile, with_log_file
from ._output import writing
from ._signals import Stop, left_in_slurm_job
from ._starts import Start
from ._trace import Timings

if TYPE_CHECKING:
    from .._engine import Engine


@click.command()
@click.argument("recipe", required=False)
@with_flags
@click.option(
    "--run-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where the run is kept. A run that is already there goes on.  [default: a new one under runs/]",
)
@click.option(
    "--time-limit", metavar="T", help="Save and stop shortly before T: 5400, 90m, 1h30m or 1:30:00."
)
@click.option("--dry-run", is_flag=True, help="Describe the run and try its largest batch. Writes nothing.")
@click.option("--trace", is_flag=True, help="Show which plugin ran in which hook, and for how long.")
@click.option(
    "--reopen", is_flag=True, help="Go on with a run that a plugin has finished, by stopping early."
)
@with_log_file
def run(
    recipe: str | None,
    run_dir: Path | None,
    time_limit: str | None,
    dry_run: bool,
    trace: bool,
    reopen: bool,
    log_file: LogFile,
    **flags: Any,
) -> None:
    """Train, or go on with a run.

    RECIPE is FILE.py, MODULE:FUNCTION or CONFIG.toml. Without one, the run in --run-dir goes on with
    its own settings, or else the demo is trained.
    """
    began, context = time.monotonic(), click.get_current_context()
    run_dir = run_dir and run_dir.expanduser().absolute()
    config = settings_of(recipe) if recipe else _own_settings(run_dir)
    config.run_dir = run_dir or config.run_dir
    config.dry_run, config.trace = dry_run or config.dry_run, trace or config.trace
    limit = config.time_limit if time_limit is None else _config.seconds(time_limit)
    program, runs = _program(), Path("runs").absolute()  # before `start` enters the run's working directory
    job = start(config, **flags)
    if config.dry_run:
        from ._dry_run import describe

        join_ranks(job)
        with _prepared(job) as (build, timings):
            describe(build, timings)
        return

    # The margin is for the last window and the save.
    limit = limit or left_in_slurm_job(began)
    stop = Stop(math.inf if limit is None else began + limit - min(limit / 20, 120))
    ranks = join_ranks(job) if world_size() > 1 else None  # until then, a signal may as well end the job
    stop.patient = ranks is not None
    with stop.listening():
        ranks = ranks or join_ranks(job)
        config.run_dir = config.run_dir or _new_run_dir(runs, config, ranks)
        record = Start(config.recipe, [*program, *context.meta.get("hookloop.arguments", ())], config.run_dir)
        engine = _train(job, config.run_dir, stop, reopen, record, log_file)
        reasons = ranks.gather((stop.signal, stop.timed_out and not engine.done))
        number = next((number for number, _ in reasons if number), None)
        if number or any(late for _, late in reasons):
            why = signal.Signals(number).name if number else "the time limit"
            if not engine.done:
                command = shlex.join([*program, "run", "--run-dir", str(config.run_dir)])
                logger.info(
                    "stopped by %s at step %d. To go on:\n%s", why, engine.run.global_train_step, command
                )
            ranks.gather(None)  # torchrun ends all ranks when one exits like this
            context.exit(128 + (number or signal.SIGTERM))


def join_ranks(job: Job) -> Any:
    """Before the recipe is imported: it may ask for its rank, or set what the device reads when it starts."""
    from .. import _wiring
    from .._base.device import name_device

    # Even looking for the best device makes CUDA read CUDA_VISIBLE_DEVICES, and one process need not look.
    unasked = job.device in (None, "auto") and world_size() == 1
    return _wiring.join_ranks(name_device("cpu" if unasked else job.device))


def _train(job: Job, run_dir: Path, stop: Stop, reopen: bool, record: Start, log_file: LogFile) -> Engine:
    with _prepared(job) as (build, trace):
        engine = build.engine(run_dir=run_dir, checkpoints=build.checkpoints, trace=trace)
        with engine.open(reopen=reopen):  # a recipe that is refused leaves no directory behind
            logger.info("run directory: %s", run_dir)
            stop.attach(engine.run)
            first, trains = engine.run.rank == 0, not engine.done  # a finished run's files stay as they are
            if trains:
                log_file.open(run_dir)
            if first:
                _record(build.config, run_dir / _config.NAME, write=trains)
                record.report_changed_recipe(engine.run)
            hear_all_ranks()
            with record.recording(engine, stop.reason) if first and trains else contextlib.nullcontext():
                history = engine.train()
    if history and engine.done and "progress" not in [plugin.name for plugin in build.recipe.plugins]:
        logger.info("%s", ", ".join(f"{key} {value:.5g}" for key, value in history[-1].items()))
    return engine


@contextlib.contextmanager
def _prepared(job: Job) -> Iterator[tuple[Build, Timings | None]]:
    build = Build(job)
    _check_dropped(build)
    with Timings().reported() if build.config.trace else contextlib.nullcontext() as trace:
        yield build, trace


def _own_settings(run_dir: Path | None) -> Config:
    if run_dir and (run_dir / _config.NAME).exists():
        return _config.read(run_dir / _config.NAME)
    if run_dir and _config.holds_run(run_dir):
        raise BadSetting(f"{run_dir} holds a run but no {_config.NAME}; name its recipe to go on with it")
    logger.info("no recipe was given, so this is the demo: a character model of Python's documentation")
    return Config()


def _new_run_dir(runs: Path, config: Config, ranks: Any) -> Path:
    name = "demo" if config.recipe == _config.DEMO else Path(_config.split(config.recipe)[0]).name
    fresh = runs / f"{name.removesuffix('.py')}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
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


def _saved(path: Path) -> Config | None:
    with contextlib.suppress(BadSetting):
        if _config.is_written(path):
            return _config.read(path)
    return None


def _check_dropped(build: Build) -> None:
    """Refuse a misspelt --no-plugin. It may name a plugin that only the run's past knows."""
    from .._persistence import choice

    dropped, known, run_dir = set(build.config.no_plugins), build.known_plugins, build.config.run_dir
    if run_dir and (saved := _saved(run_dir / _config.NAME)):
        known = known | {*saved.defaults.get("all_plugins", ()), *saved.no_plugins}
    if run_dir and dropped - known and _config.holds_run(run_dir):
        known = known | set(choice.whole(run_dir, "last")["plugins"])
    for name in dropped - known:
        raise BadSetting(f"unknown plugin {name!r} in --no-plugin{suggest(name, known)}")


def _record(config: Config, path: Path, *, write: bool) -> None:
    """Report what differs from the run's earlier settings, and keep the new ones."""
    from .._optim.build import RECIPE_SETTINGS

    if saved := _saved(path):
        old, new = _flat(saved), _flat(config)
        # An option that comes or goes with its plugin is no news beside that.
        for key in sorted(old.keys() & new.keys() | saved.set.keys() ^ config.set.keys()):
            before, after = (repr(side[key]) if key in side else "unset" for side in (old, new))
            if old.get(key) != new.get(key) and key not in RECIPE_SETTINGS:  # the engine reports those
                logger.warning("changed setting: %s was %s and is now %s", key, before, after)
    elif write and path.exists():
        with writing(copy := path.with_suffix(f".{secrets.token_hex(2)}.toml")) as temporary:
            shutil.copy(path, temporary)
        logger.warning("%s now holds the run's settings; what it held is in %s", path, copy)
    if write:
        with writing(path) as temporary:
            temporary.write_bytes(config.dumps())


def _flat(config: Config) -> dict[str, Any]:
    head = {"the recipe": config.recipe, "the device": config.device or "auto", "[env]": config.env}
    return head | config.defaults | config.set


def _program() -> list[str]:
    """How to start this command again."""
    if world_size() > 1:
        local = int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))
        launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={local}"]
        if local == world_size():
            return [*launch, "--standalone", "-m", "hookloop"]
        endpoint = f"--rdzv-endpoint={os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        return [
            *launch,
            f"--nnodes={world_size() // local}",
            "--rdzv-backend=c10d",
            endpoint,
            "-m",
            "hookloop",
        ]
    if Path(sys.argv[0]).name != "engine":
        return [sys.executable, "-m", "hookloop"]
    script = os.path.abspath(sys.argv[0])
    return ["engine" if shutil.which("engine") == script else script]
