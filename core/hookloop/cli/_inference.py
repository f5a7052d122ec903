"""Using a trained run: evaluating it, writing its outputs, and exporting its weights."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from .. import Engine, Recipe
from . import _export, _results
from ._build import Build
from ._config import Config
from ._console import BadSetting, hear_all_ranks, logger, rank
from ._core import jsonable, registry, suggest
from ._core_torch import (
    call_score,
    choice,
    held_out_sets,
    join_ranks,
    require_unsharded,
    rows_file_name,
    selection,
    weights_of,
)
from ._output import refuse_run_file, writing
from ._run_config import require_known_plugins
from ._signals import unwinding

_WRITERS = {".txt": _results.write_txt, ".npz": _results.write_npz, ".jsonl": _results.write_jsonl}


class Trained:
    """A checkpoint of a run. `dropped` has the plugins that this command's own --no-plugin names."""

    def __init__(self, run_dir: Path, checkpoint: str | None, dropped: Sequence[str]) -> None:
        self._run_dir, self._dropped = run_dir, dropped
        self._checkpoint = selection.default_choice(run_dir) if checkpoint is None else checkpoint

    def leaves_out_weights(self) -> bool:
        return selection.leaves_out_weights(self._run_dir, self._checkpoint)

    def evaluate(self, config: Config, names: Sequence[str], out: Path | None) -> None:
        engine = self._restore(config)
        recipe, sets = engine.run.recipe, _sets(engine, names)
        if out and not recipe.forward:
            raise BadSetting("--out is for what the recipe's `forward` gives, and the recipe has none")
        paths = {name: out / rows_file_name(name) for name in sets} if out else {}
        for path in paths.values():
            refuse_run_file(path)
        original, scores = dataclasses.replace(recipe), dict[str, float]()
        for name, data in sets.items():
            if original.score or out:
                recipe.score = functools.partial(_write_and_score, original, name, paths.get(name))
            scores |= {f"{name}/{key}": value for key, value in engine.evaluate(data).items()}
        if rank() == 0:
            click.echo(json.dumps(jsonable(scores)))

    def forward(self, config: Config, name: str | None, out: Path) -> None:
        engine = self._restore(config)
        sets = _sets(engine, [name] if name else [])
        if len(sets) > 1 and "dev" not in sets:
            flags = " or --data ".join(sets)
            raise BadSetting(f"the recipe has several eval_data; choose with --data {flags}")
        results = engine.forward(sets.get("dev", next(iter(sets.values()))), collect=True)
        if rank() > 0:
            list(results)  # empty, once this rank's have been handed over
            return
        with unwinding(), writing(out) as temporary:
            count = _WRITERS[out.suffix.lower()](results, temporary)
        logger.info("wrote %d sequences to %s", count, out)

    def export_checkpoint(self, out: Path) -> None:
        """Write a file from the checkpoint alone, without the recipe."""
        require_known_plugins(self._dropped, set(registry.installed()), self._run_dir)
        weights = choice.weights(self._run_dir, self._checkpoint, self._dropped)["model"]
        with unwinding():
            _export.write_file(weights, out)
        logger.info("wrote the weights to %s", out)

    def export_model(self, config: Config, out: Path, *, is_file: bool) -> None:
        """Build the recipe's model, load the checkpoint into it, and write that."""
        engine = self._restore(config)
        require_unsharded(engine.run.model)
        if rank() == 0:
            with unwinding():
                if is_file:
                    _export.write_file(weights_of(engine.run.model), out)
                else:
                    _export.write_folder(engine.run.recipe, out)
        logger.info("wrote the weights to %s", out)

    def _restore(self, config: Config) -> Engine:
        """An engine without the run directory, so that it works beside a run that is training."""
        ranks = join_ranks(config.device)
        build = Build(config)
        require_known_plugins(self._dropped, build.known_plugins, self._run_dir)
        if build.recipe.init and not ranks.on_first(self.leaves_out_weights):
            build.recipe.init = None
        # A plugin that the run itself has turned off since may have made this checkpoint's scored weights.
        engine = build.engine(without={*self._dropped, *build.automatic.keys() & config.no_plugins})
        engine.load(self._run_dir, self._checkpoint)
        hear_all_ranks()
        return engine


def _write_and_score(recipe: Recipe, name: str, path: Path | None, rows: list[dict[str, Any]]) -> Any:
    """Stands in for the recipe's `score`, which rank 0 calls with all rows of a set."""
    if path:
        with unwinding(), writing(path) as temporary:
            _results.write_jsonl(rows, temporary)
        logger.info("wrote %d sequences to %s", len(rows), path)
    return call_score(recipe, rows, name) if recipe.score else {}


def _sets(engine: Engine, names: Sequence[str]) -> dict[str, Any]:
    """The named sets, or without a name all of `eval_data`."""
    recipe, sets = engine.run.recipe, engine.run.eval_sets
    others = held_out_sets(recipe) | ({} if recipe.train_data is None else {"train": recipe.train_data})
    if not names and not sets:
        raise BadSetting(
            f"the recipe has no eval_data; for its other data, give --data {' or --data '.join(others)}"
        )
    for name in set(names) - sets.keys() - others.keys():
        raise BadSetting(f"unknown data {name!r}{suggest(name, sets | others)}")
    return {name: (sets | others)[name] for name in names} or sets
