"""`engine eval`, `engine forward` and `engine export`: their flags. `_inference` does the work.

It imports torch, which has to see the [env] of the run's config, so each command imports it late.
"""

from __future__ import annotations

import importlib.util
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from . import _config
from ._config import Config
from ._console import BadSetting
from ._core import EngineError, run_files
from ._job import apply_flags, checkpoint_option, settings_of, with_flags
from ._output import refuse_run_file

_WEIGHTS = (".pt", ".safetensors")
_FILE = click.Path(dir_okay=False, path_type=Path)

_run_dir = click.argument(
    "run_dir", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
)
_recipe = click.option(
    "--recipe", metavar="RECIPE", help="Use this recipe or config instead of the run's own."
)


def _results_file(ctx: click.Context, parameter: click.Parameter, path: Path) -> Path:
    if path.suffix.lower() not in (".txt", ".npz", ".jsonl"):
        raise click.BadParameter(f"{path} must end in .txt or .npz or .jsonl")
    return path.expanduser().absolute()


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
@checkpoint_option
@click.option(
    "--data",
    multiple=True,
    metavar="NAME",
    help="One of the recipe's eval_data or test_data, or train. Repeatable.  [default: all eval_data]",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Also write what forward gives for each set, as DIR/SET.jsonl.",
)
@_recipe
@with_flags
def evaluate(
    run_dir: Path, checkpoint: str | None, data: tuple[str, ...], out: Path | None, **flags: Any
) -> None:
    """Evaluate a run, and print the scores as JSON."""
    out = out and out.expanduser().absolute()
    config = _settings(run_dir, **flags)
    from ._inference import Trained  # noqa: PLC0415

    Trained(run_dir, checkpoint, flags["no_plugins"]).evaluate(config, data, out)


@click.command()
@_run_dir
@click.option("--out", required=True, type=_FILE, callback=_results_file, help="A .txt, .npz or .jsonl file.")
@checkpoint_option
@click.option(
    "--data", metavar="NAME", help="One of the recipe's eval_data or test_data, or train.  [default: dev]"
)
@_recipe
@with_flags
def forward(run_dir: Path, checkpoint: str | None, out: Path, data: str | None, **flags: Any) -> None:
    """Write the model's output for each sequence."""
    refuse_run_file(out)
    config = _settings(run_dir, **flags)
    from ._inference import Trained  # noqa: PLC0415

    Trained(run_dir, checkpoint, flags["no_plugins"]).forward(config, data, out)


@click.command()
@_run_dir
@click.option(
    "--out",
    required=True,
    metavar="PATH",
    callback=_file_or_folder,
    help="A .pt or .safetensors file, or a folder for the recipe's export or the model's save_pretrained.",
)
@checkpoint_option
@_recipe
@with_flags
def export(run_dir: Path, checkpoint: str | None, out: Path, **flags: Any) -> None:
    """Write the weights that were scored: a plain state dict, or a folder."""
    refuse_run_file(out)
    if out.suffix.lower() == ".safetensors" and not importlib.util.find_spec("safetensors"):
        command = f"{shlex.quote(sys.executable)} -m pip install safetensors"
        raise EngineError(f"writing .safetensors needs safetensors; install it with: {command}")
    is_file = out.suffix.lower() in _WEIGHTS
    needs_recipe = not is_file or flags["recipe"] or flags["plugins"] or flags["assignments"]
    needs_recipe = needs_recipe or run_files.newest_outline(run_dir).get("frozen")
    config = _settings(run_dir, **flags) if needs_recipe else None
    from ._inference import Trained  # noqa: PLC0415

    trained = Trained(run_dir, checkpoint, flags["no_plugins"])
    if config or trained.leaves_out_weights():
        trained.export_model(config or _settings(run_dir, **flags), out, is_file=is_file)
    else:
        trained.export_checkpoint(out)


def _settings(run_dir: Path, recipe: str | None, **flags: Any) -> Config:
    if recipe is None and not (run_dir / _config.NAME).is_file():
        raise BadSetting(
            f"{run_dir} has no {_config.NAME}: give a run directory, or name its recipe with --recipe"
        )
    return apply_flags(settings_of(recipe or str(run_dir)), **flags)
