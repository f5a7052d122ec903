"""`engine run --from`: whether a branch is still to be made, and the settings that it starts with."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from . import _config
from ._config import Config
from ._console import BadSetting
from ._core import registry, run_files
from ._options import Text, options_of


class Branch(NamedTuple):
    """Where a new run is to begin."""

    source: Path
    checkpoint: str | None


def pending(source: Path, checkpoint: str | None, run_dir: Path | None) -> Branch | None:
    """The branch to make, or None if an earlier start of the same command has made it."""
    source = source.expanduser().resolve()
    if run_dir and run_dir.resolve() == source:
        raise BadSetting("a branch needs a --run-dir of its own; without --from, the run itself goes on")
    if not run_dir or not run_files.list_checkpoints(run_dir):
        if not run_files.list_checkpoints(source):
            raise BadSetting(f"there is no checkpoint in {source} to branch from")
        return Branch(source, checkpoint)
    origin = run_files.newest_outline(run_dir).get("directory", {}).get("branched_from")
    if not origin or origin["run_dir"] != str(source) or checkpoint not in (None, origin["checkpoint"]):
        held = "a branch from {checkpoint} of {run_dir}".format_map(origin) if origin else "another run"
        raise BadSetting(
            f"{run_dir} already holds {held}. Give another --run-dir, or leave out --from to go on with it"
        )
    return None


def settings(source: Path, run_dir: Path | None, given: Config | None) -> Config:
    """The branch's own settings once it has begun, and until then those of the run that it comes from.

    `given` is the command's RECIPE. A config replaces all those settings, and a recipe only the recipe.
    """
    has_begun = run_dir and run_files.list_checkpoints(run_dir) and (run_dir / _config.NAME).is_file()
    path = (run_dir if run_dir and has_begun else source.expanduser()) / _config.NAME
    if given and (given != Config(recipe=given.recipe) or not path.is_file()):
        return given
    if not path.is_file():
        raise BadSetting(
            f"{source} has no {_config.NAME}; name its recipe: engine run RECIPE --from {source}"
        )
    config = _config.read(path)
    config.recipe, config.is_inherited = (given or config).recipe, not has_begun
    return config


def drop_per_run_options(config: Config) -> None:
    """Drop the inherited options that belong to one run, such as the name under which it is tracked."""
    for key, value in list(config.set.items()) if config.is_inherited else ():
        owner, _, name = key.partition(".")
        if name and owner in registry.installed() and not isinstance(value, Text):
            option = options_of(registry.load(owner)).get(name)
            if option and option.per_run:
                del config.set[key]
