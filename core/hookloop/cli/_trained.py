"""`engine eval`, `engine forward` and `engine export`: using a trained run."""

from __future__ import annotations

import importlib.util
import json
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .._base.errors import EngineError, suggest
from . import _config
from ._console import BadSetting, hear_all_ranks, logger
from ._job import Build, Command, settings_of, start, with_flags
from ._output import writing
from ._signals import unwinding
from ._train import join_ranks

if TYPE_CHECKING:
    from .._engine import Engine

_WEIGHTS = (".pt", ".safetensors")

_run_dir = click.argument(
    "run_dir", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
)


def _choice(ctx: click.Context, parameter: click.Parameter, text: str) -> str:
    """A file's path has to outlast the change to the run's working directory."""
    path = Path(text).expanduser()
    return str(path.absolute()) if text not in ("last", "best") and os.path.isfile(path) else text


_checkpoint = click.option(
    "--checkpoint",
    default="last",
    show_default=True,
    metavar="WHICH",
    callback=_choice,
    help="last, best, epoch:20, a file, or the averages best:3 and last:5.",
)
_recipe = click.option(
    "--recipe", metavar="RECIPE", help="Use this recipe or config instead of the run's own."
)


def _out(*suffixes: str) -> Command:
    def check(ctx: click.Context, parameter: click.Parameter, path: Path) -> Path:
        if path.suffix.lower() not in suffixes:
            raise click.BadParameter(f"{path} must end in {' or '.join(suffixes)}")
        return path.expanduser().absolute()

    kind = click.Path(dir_okay=False, path_type=Path)
    return click.option(
        "--out", required=True, type=kind, callback=check, help=f"A {' or '.join(suffixes)} file."
    )


def _file_or_folder(ctx: click.Context, parameter: click.Parameter, text: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if path.suffix.lower() in _WEIGHTS:
        if path.is_dir():
            raise click.BadParameter(f"{text} is a folder with the name of a file")
    elif path.is_file() or (path.suffix[1:].isalpha() and not path.is_dir() and not text.endswith("/")):
        raise click.BadParameter(f"{text} must end in .pt or .safetensors, or name a folder")
    return path


@click.command("eval")
@_run_dir
@_checkpoint
@click.option(
    "--data",
    metavar="NAME",
    help="One of the recipe's eval_data or test_data, or train.  [default: all eval_data]",
)
@_recipe
@with_flags
def evaluate(data: str | None, **options: Any) -> None:
    """Evaluate a run, and print the scores as JSON."""
    from ._results import jsonable

    engine, _ = _restore(**options)
    scores = {
        f"{name}/{key}": value
        for name, batches in _sets(engine, data).items()
        for key, value in engine.evaluate(batches).items()
    }
    if engine.run.rank == 0:
        click.echo(json.dumps(jsonable(scores)))


@click.command()
@_run_dir
@_out(".txt", ".npz", ".jsonl")
@_checkpoint
@click.option(
    "--data", metavar="NAME", help="One of the recipe's eval_data or test_data, or train.  [default: dev]"
)
@_recipe
@with_flags
def forward(out: Path, data: str | None, **options: Any) -> None:
    """Write the model's output for each sequence."""
    from . import _results

    _refuse_own_file(out, options["run_dir"])
    engine, ranks = _restore(**options)
    sets = _sets(engine, data)
    if len(sets) > 1 and "dev" not in sets:
        raise BadSetting(f"the recipe has several eval_data; choose with --data {' or --data '.join(sets)}")
    batches = sets.get("dev", next(iter(sets.values())))
    results = engine.forward(batches, collect=True)
    if ranks.rank > 0:
        list(results)  # empty, once this rank's have been handed over
        return
    writers = {".txt": _results.write_txt, ".npz": _results.write_npz, ".jsonl": _results.write_jsonl}
    write = writers[out.suffix.lower()]
    with unwinding(), writing(out) as temporary:
        count = write(results, temporary)
    logger.info("wrote %d sequences to %s", count, out)


@click.command()
@_run_dir
@click.option(
    "--out",
    required=True,
    metavar="PATH",
    callback=_file_or_folder,
    help="A .pt or .safetensors file, or a folder for the recipe's export or the model's save_pretrained.",
)
@_checkpoint
@_recipe
@with_flags
def export(out: Path, **options: Any) -> None:
    """Write the weights that were scored: a plain state dict, or a folder."""
    _refuse_own_file(out, options["run_dir"])
    if out.suffix.lower() == ".safetensors" and not importlib.util.find_spec("safetensors"):
        command = f"{shlex.quote(sys.executable)} -m pip install safetensors"
        raise EngineError(f"writing .safetensors needs safetensors; install it with: {command}")
    from . import _export

    if out.suffix.lower() in _WEIGHTS:
        weights = _weights(options)
        with unwinding():
            _export.write_file(weights, out)
    else:
        engine, ranks = _unsharded(options)
        if ranks.rank == 0:
            with unwinding():
                _export.write_folder(engine.run.recipe, out)
    logger.info("wrote the weights of checkpoint %s to %s", options["checkpoint"], out)


def _weights(options: dict[str, Any]) -> dict[str, Any]:
    """The recipe is built only for frozen weights that the checkpoint leaves out."""
    from .._base.state_dicts import plain_state
    from .._persistence import choice

    state = choice.weights(options["run_dir"], options["checkpoint"])
    if not state.get("frozen"):
        return state["model"]  # type: ignore[no-any-return]
    model = _unsharded(options)[0].run.model
    return plain_state(model.train())  # as in a checkpoint, with no adapter merged


def _unsharded(options: dict[str, Any]) -> tuple[Engine, Any]:
    from .._base.shards import is_sharded

    engine, ranks = _restore(**options)
    if any(map(is_sharded, engine.run.model.parameters())):
        raise EngineError("export needs the whole model; run it in one process, without torchrun")
    return engine, ranks


def _restore(run_dir: Path, checkpoint: str, recipe: str | None, **flags: Any) -> tuple[Engine, Any]:
    if recipe is None and not (run_dir / _config.NAME).is_file():
        raise BadSetting(
            f"{run_dir} has no {_config.NAME}: give a run directory, or name its recipe with --recipe"
        )
    job = start(settings_of(recipe or str(run_dir)), **flags)
    ranks = join_ranks(job)
    engine = Build(job).engine()  # without the run directory, so this works beside a run that is training
    engine.load(run_dir, checkpoint)
    hear_all_ranks()
    return engine, ranks


def _sets(engine: Engine, name: str | None) -> dict[str, Any]:
    from .._api.recipe import eval_sets, held_out_sets

    recipe = engine.run.recipe
    sets = eval_sets(recipe)
    if name is None:
        if not sets:
            others = " or --data ".join([*held_out_sets(recipe), "train"])
            raise BadSetting(f"the recipe has no eval_data; for its other data, give --data {others}")
        return sets
    sets |= held_out_sets(recipe)
    sets |= {} if recipe.train_data is None else {"train": recipe.train_data}
    if name not in sets:
        raise BadSetting(f"unknown data {name!r}{suggest(name, sets)}")
    return {name: sets[name]}


def _refuse_own_file(out: Path, run_dir: Path) -> None:
    own = [run_dir / name for name in ("metrics.jsonl", "starts.jsonl", "log.txt", "checkpoints")]
    if out.resolve() in own or out.resolve().match("checkpoints/step-*.pt"):
        raise BadSetting(f"{out} is one of a run's own files; choose another name")
