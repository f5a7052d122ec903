"""`engine eval`, `engine forward` and `engine export`: using a trained run."""

from __future__ import annotations

import importlib.util
import json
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

_run_dir = click.argument(
    "run_dir", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
)
_checkpoint = click.option(
    "--checkpoint",
    type=click.Choice(["last", "best"]),
    default="last",
    show_default=True,
    help="Which weights.",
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


@click.command("eval")
@_run_dir
@_checkpoint
@click.option(
    "--data", metavar="NAME", help="One of the recipe's eval_data, or train.  [default: all eval_data]"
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
@_out(".npz", ".jsonl")
@_checkpoint
@click.option("--data", metavar="NAME", help="One of the recipe's eval_data, or train.  [default: dev]")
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
    results = engine.forward(batches)
    if ranks.world_size > 1:
        results = _results.on_first_rank(results, batches, ranks)
    if ranks.rank > 0:
        list(results)  # empty, once this rank's have been handed over
        return
    write = _results.write_npz if out.suffix.lower() == ".npz" else _results.write_jsonl
    with unwinding(), writing(out) as temporary:
        count = write(results, temporary)
    logger.info("wrote %d sequences to %s", count, out)


@click.command()
@_run_dir
@_out(".pt", ".safetensors")
@_checkpoint
def export(run_dir: Path, out: Path, checkpoint: str) -> None:
    """Write a run's plain weights, for the model's load_state_dict."""
    _refuse_own_file(out, run_dir)
    safe = out.suffix.lower() == ".safetensors"
    if safe and not importlib.util.find_spec("safetensors"):
        command = f"{shlex.quote(sys.executable)} -m pip install safetensors"
        raise EngineError(f"writing .safetensors needs safetensors; install it with: {command}")
    import torch

    from .._persistence import checkpoints

    weights = checkpoints.find(run_dir, checkpoint)["model"]
    with unwinding(), writing(out) as temporary:
        if safe:
            _save_safetensors(weights, temporary)
        else:
            with temporary.open("wb") as file:
                torch.save(weights, file)
    logger.info("wrote the %s checkpoint's weights to %s", checkpoint, out)


def _save_safetensors(weights: dict[str, Any], path: Path) -> None:
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors, storages = {}, set()
    for key, value in weights.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise EngineError(f"safetensors holds only dense tensors, which {key} is not; export to .pt")
        # The format cannot share memory. A copy under each name lets a tied model load strictly.
        storage = value.untyped_storage().data_ptr()
        tensors[key] = (value.clone() if storage in storages else value).contiguous()
        storages.add(storage)
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except (SafetensorError, KeyError) as error:  # a full disk, or a dtype that the format lacks
        raise EngineError(f"safetensors could not write the weights: {error}") from None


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
    from .._api.recipe import eval_sets

    recipe = engine.run.recipe
    sets = eval_sets(recipe)
    if name is None:
        if not sets:
            raise BadSetting("the recipe has no eval_data; for its training data, give --data train")
        return sets
    sets |= {} if recipe.train_data is None else {"train": recipe.train_data}
    if name not in sets:
        raise BadSetting(f"unknown data {name!r}{suggest(name, sets)}")
    return {name: sets[name]}


def _refuse_own_file(out: Path, run_dir: Path) -> None:
    if out.resolve() == run_dir / "metrics.jsonl" or out.resolve().match("checkpoints/step-*.pt"):
        raise BadSetting(f"{out} is one of a run's own files; choose another name")
