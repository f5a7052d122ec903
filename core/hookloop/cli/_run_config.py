"""A run's own config.toml: writing it, and comparing a new start's settings with it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from . import _config
from ._config import Config
from ._console import BadSetting, logger, secrets
from ._core import run_files, suggest
from ._output import writing


def saved(run_dir: Path) -> Config | None:
    """The settings of the run's latest start, if the command has written them."""
    with contextlib.suppress(BadSetting):
        if _config.is_written(run_dir / _config.NAME):
            return _config.read(run_dir / _config.NAME)
    return None


def write(config: Config, run_dir: Path) -> None:
    """Write config.toml. One that a person has written is kept under another name."""
    path = run_dir / _config.NAME
    if path.exists() and not saved(run_dir):
        with writing(copy := path.with_suffix(f".{os.urandom(2).hex()}.toml"), private=True) as temporary:
            temporary.write_bytes(path.read_bytes())
        logger.warning("%s now holds the run's settings; what it held is in %s", path, copy)
    with writing(path, private=config.holds_secrets) as temporary:
        temporary.write_bytes(config.dumps())


def report_changes(earlier: Config, config: Config, reported: Collection[str]) -> None:
    """Log each setting that differs, apart from those that the engine has `reported` itself."""
    old, new = _flat(earlier), _flat(config)
    # An option that comes or goes with its plugin is not worth a line of its own.
    for key in sorted((old.keys() & new.keys() | earlier.set.keys() ^ config.set.keys()) - set(reported)):
        before, after = (
            repr(secrets.value(side[key], key)) if key in side else "unset" for side in (old, new)
        )
        if before != after and old.get(key) != new.get(key):
            logger.warning("changed setting: %s was %s and is now %s", key, before, after)
        elif key in earlier.set and key in config.set and old[key] != new[key]:
            logger.warning("changed setting: the secret in %s", key)
    for name in sorted(earlier.env | config.env):
        if earlier.env.get(name) != config.env.get(name):
            logger.warning("changed setting: %s under [env]", name)


def _flat(config: Config) -> dict[str, Any]:
    return {"the recipe": config.recipe, "the device": config.device or "auto"} | config.defaults | config.set


def require_known_plugins(dropped: Iterable[str], known: set[str], run_dir: Path | None) -> None:
    """Refuse a misspelt --no-plugin. It may name a plugin that only the run's past knows."""
    if run_dir and set(dropped) - known:
        earlier = saved(run_dir) or Config()
        known = known | {*earlier.defaults.get("all_plugins", ()), *earlier.no_plugins}
        known |= set(run_files.newest_outline(run_dir).get("plugins", ()))
    for name in set(dropped) - known:
        raise BadSetting(f"unknown plugin {name!r} in --no-plugin{suggest(name, known)}")
