"""`engine run`: its flags, and which settings it starts from. `_training` does the work."""

from __future__ import annotations

import math
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import click

from . import _branching, _config
from ._config import Config
from ._console import BadSetting, logger, world_size
from ._core import run_files
from ._job import apply_flags, checkpoint_option, settings_of, with_flags
from ._log_file import LogFile, with_log_file
from ._signals import Stop, left_in_slurm_job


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
    "--from",
    "source",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="RUN_DIR",
    help="Branch: go on from that run's --checkpoint, with its settings, and leave it as it is.",
)
@checkpoint_option
@click.option(
    "--time-limit", metavar="T", help="Save and stop shortly before T: 5400, 90m, 1h30m or 1:30:00."
)
@click.option("--dry-run", is_flag=True, help="Describe the run and try its largest batch. Writes nothing.")
@click.option("--trace", is_flag=True, help="Show where the time goes: data, each plugin's hooks, saving.")
@click.option(
    "--reopen", is_flag=True, help="Go on with a run that a plugin has finished, by stopping early."
)
@with_log_file
def run(
    recipe: str | None,
    run_dir: Path | None,
    source: Path | None,
    checkpoint: str | None,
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
    began = time.monotonic()
    run_dir = run_dir and run_dir.expanduser().absolute()
    if checkpoint and not source:
        raise BadSetting("going on from another checkpoint is a branch: add --from RUN_DIR --run-dir NEW")
    given = settings_of(recipe) if recipe else None
    run_dir = run_dir or (given.run_dir if given else None)
    branch = _branching.pending(source, checkpoint, run_dir) if source else None
    config = _branching.settings(source, run_dir, given) if source else given or _own_settings(run_dir)
    config.run_dir = run_dir
    config.dry_run, config.trace = dry_run or config.dry_run, trace or config.trace
    limit = config.time_limit if time_limit is None else _config.seconds(time_limit)
    program, runs = _program(), Path("runs").absolute()  # before the run's working directory is entered
    apply_flags(config, **flags)

    # The margin is for the last window and the save.
    limit = limit or left_in_slurm_job(began)
    stop = Stop(math.inf if limit is None else began + limit - min(limit / 20, 120))
    with stop.listening():
        from . import _training  # noqa: PLC0415 (it imports torch, which has to see the config's [env])

        if config.dry_run:
            _training.dry_run(config, branch)
        else:
            _training.Training(config, stop, log_file, program).run(runs, branch, reopen)


def _own_settings(run_dir: Path | None) -> Config:
    if run_dir and (run_dir / _config.NAME).exists():
        return _config.read(run_dir / _config.NAME)
    if run_dir and run_files.list_checkpoints(run_dir):
        raise BadSetting(f"{run_dir} holds a run but no {_config.NAME}; name its recipe to go on with it")
    logger.info("no recipe was given, so this is the demo: a character model of Python's documentation")
    return Config()


def _program() -> list[str]:
    """The words that start this command again."""
    if world_size() == 1 and Path(sys.argv[0]).name == "engine":
        script = os.path.abspath(sys.argv[0])
        return ["engine" if shutil.which("engine") == script else script]
    if world_size() == 1:
        return [sys.executable, "-m", "hookloop"]
    local = int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))
    nodes = ["--standalone"]
    if local != world_size():
        endpoint = f"--rdzv-endpoint={os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        nodes = [f"--nnodes={world_size() // local}", "--rdzv-backend=c10d", endpoint]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={local}", *nodes]
    return [*torchrun, "-m", "hookloop"]
