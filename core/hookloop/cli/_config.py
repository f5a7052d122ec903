"""A job's settings, and the TOML files that hold them."""

from __future__ import annotations

import contextlib
import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from ._console import BadSetting, logger, secrets
from ._core import HIDDEN, run_files, suggest
from ._limits import TOO_DEEP, brief, require_within_limits

NAME = "config.toml"
DEMO = "hookloop._demo:recipe"
_MARK = "# The settings of a run, written by `engine run`."
_HEADER = f"""\
{_MARK}
# [defaults] only records the options that were left alone. To change one, put it under [set].

"""
_WRITTEN = ("recipe", "directory", "plugins", "no_plugins", "device", "seed", "set", "env", "defaults")
_QUOTES = "write a Windows path in single quotes"
_KINDS: dict[str, tuple[type | tuple[type, ...], str]] = {
    **dict.fromkeys(["recipe", "directory", "run_dir", "device"], (str, "text in quotes")),
    **dict.fromkeys(["plugins", "no_plugins", "secrets"], (list, 'a list of names, like ["amp"]')),
    **dict.fromkeys(["dry_run", "trace"], (bool, "true or false")),
    **dict.fromkeys(["set", "env", "defaults"], (dict, "a table")),
    "seed": (int, "a whole number from 0 to 2**63 - 1"),
    "time_limit": ((str, int, float), 'seconds, or text like "3h30m"'),
}


@dataclass
class Config:
    """What the flags hold. Paths are absolute, and the keys of `set` are dotted."""

    recipe: str = DEMO
    directory: Path | None = None
    plugins: list[str] = field(default_factory=list)
    no_plugins: list[str] = field(default_factory=list)
    device: str | None = None
    seed: int = 0
    set: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    # These belong to one invocation, and are not written.
    run_dir: Path | None = None
    time_limit: float | None = None
    dry_run: bool = False
    trace: bool = False
    seed_is_given: bool = False
    is_inherited: bool = False
    """Whether these are the settings of another run, from which this one branches."""

    @property
    def holds_secrets(self) -> bool:
        given = {"set": self.set, "env": self.env}
        return bool(secrets.value(given) != given)

    def dumps(self) -> bytes:
        """The text of a run's config.toml. It keeps a secret only if that was given explicitly."""
        table = {key: getattr(self, key) for key in _WRITTEN}
        table["directory"] = self.directory and str(self.directory)
        table["defaults"] = secrets.value(self.defaults)
        # A later start may lack the environment variable that has shown such a value to be a secret.
        if hidden := [key for key, value in self.set.items() if secrets.value(value) == HIDDEN]:
            table["secrets"] = hidden
        text = _HEADER + tomli_w.dumps({key: value for key, value in table.items() if value is not None})
        return text.encode(errors="surrogateescape")  # a path keeps its bytes in any locale


def is_written(path: Path) -> bool:
    """Whether `engine run` wrote this file, rather than a person."""
    return path.is_file() and _MARK.encode() in path.read_bytes()


def read(path: Path) -> Config:
    folder = path.absolute().parent
    try:
        text = _text(path)
        table = {key.replace("-", "_"): value for key, value in _parse(text).items()}
        for key, value in table.items():
            _check(key, value)
        table["set"] = _dotted(table, written=_MARK in text)
        secrets.learn({"secret": [table["set"].get(key) for key in table.pop("secrets", ())], **table})
        if _MARK not in text:
            _check_backslashes(table)
            table["seed_is_given"] = "seed" in table
        table["env"] = {name: _variable(name, value) for name, value in table.get("env", {}).items()}
        if "time_limit" in table:
            table["time_limit"] = seconds(str(table["time_limit"]))
        for key in table.keys() & {"directory", "run_dir"}:
            table[key] = _beside(folder, _native(table[key]))
        if "recipe" in table:
            table["recipe"] = locate(_native(table["recipe"]), folder)
    except OSError as error:
        raise BadSetting(f"cannot read the config {path}: {error.strerror}") from None
    except (ValueError, BadSetting) as error:
        raise BadSetting(f"{path}: {error}") from None
    if path.name == NAME and _MARK in text and run_files.is_run(folder):
        table.setdefault("run_dir", folder)  # a run's own config, not a copy of it
    return Config(**table)


def _text(path: Path) -> str:
    # A run's own config keeps the bytes of a path that is not UTF-8.
    with contextlib.suppress(UnicodeDecodeError):
        text = path.read_text("utf-8-sig", "surrogateescape" if is_written(path) else "strict")
        if "\0" not in text:  # as in UTF-16 without a byte-order mark
            return text
    raise BadSetting("it is not UTF-8 text; save it as UTF-8")


def _parse(text: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise BadSetting(f"a value {TOO_DEEP}") from None
    except tomllib.TOMLDecodeError as error:
        message = str(error)
        if place := re.search(r"at line (\d+)", message):  # quoted, so that an invisible character shows
            message += ": " + brief(text.split("\n")[int(place[1]) - 1])
        if re.search("Unescaped|hex value", str(error)):
            message += f"; {_QUOTES}"
        raise BadSetting(message) from None
    except ValueError:  # more digits than Python reads
        raise BadSetting("a number is too large; the limit for a whole number is 2**63 - 1") from None
    if not table:
        raise BadSetting("the config is empty")
    return table


def _native(text: str) -> str:
    """`text` for the operating system: its UTF-8 bytes, where the locale cannot encode it."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode())
    return text


def _check(key: str, value: Any) -> None:
    if key not in _KINDS:
        hint = suggest(key, _KINDS)
        raise BadSetting(
            f"unknown key {brief(key)}{hint if hint.endswith('?') else f'{hint}. Options go under [set]'}"
        )
    kind, wanted = _KINDS[key]
    require_within_limits(key, value, numbers=kind is not dict)  # an option's own message names it
    valid = isinstance(value, kind) and isinstance(value, bool) == (kind is bool)
    if valid and kind is list:
        valid = all(isinstance(name, str) for name in value)
    if not valid or (kind is int and not 0 <= value < 2**63):
        raise BadSetting(f"{key} takes {wanted}, not {brief(value)}")


def _check_backslashes(table: dict[str, Any]) -> None:
    """Catch Windows paths in double quotes, whose backslashes TOML reads as escapes."""
    for key in ("recipe", "directory", "run_dir"):
        if re.search(r"[\x00-\x1f]", table.get(key, "")):
            raise BadSetting(f"{key} = {brief(table[key])} holds a control character; {_QUOTES}")
    waiting = [*table["set"].items(), *table.get("env", {}).items()]
    for key, value in waiting:
        if isinstance(value, list | dict):
            waiting += [(key, each) for each in (value.values() if isinstance(value, dict) else value)]
        elif isinstance(value, str) and re.search(r"[\w.~][\b\t\n\f\r]\w|^[A-Za-z]:[\b\t\n\f\r]", value):
            # A prompt or a separator may well hold one.
            logger.warning("%s = %s holds a control character; %s", key, brief(value), _QUOTES)


def _dotted(table: dict[str, Any], *, written: bool) -> dict[str, Any]:
    """[set] with dotted keys, whether TOML has read `amp.dtype` as a table or as one key.

    In a run's own config, a table that is a recipe's option is its whole value, and stays in one piece.
    """
    plugins = table.get("defaults", {}).get("all_plugins", ())
    owners = {"checkpoints", *plugins, *table.get("plugins", ())}
    flat: dict[str, Any] = {}
    for key, value in table.get("set", {}).items():
        nested = isinstance(value, dict) and value and "." not in key and (key in owners or not written)
        flat |= {f"{key}.{inner}": item for inner, item in value.items()} if nested else {key: value}
    return flat


def _variable(name: str, value: Any) -> str:
    if not isinstance(value, str | int | float) or not name or "=" in name or "\0" in f"{name}{value}":
        raise BadSetting(f"[env] takes variables with text or numbers, not {name} = {brief(value)}")
    return _native(str(int(value) if isinstance(value, bool) else value))


def _beside(folder: Path, name: str) -> Path:
    path = folder / os.path.expanduser(name)
    return path if path.exists() else folder / os.path.expanduser(name.replace("\\", "/"))


def split(recipe: str) -> tuple[str, str]:
    """A recipe's file or module, and its function."""
    where, colon, function = recipe.rpartition(":")
    return (where, function) if colon and function.isidentifier() else (recipe, "recipe")


def locate(recipe: str, folder: Path) -> str:
    """Make a recipe's file absolute. A module stays as it is."""
    where, _ = split(recipe)
    path = _beside(folder, where)
    if where.endswith(".py") or path.is_file():
        return os.path.abspath(path) + recipe.removeprefix(where)
    return recipe


def seconds(text: str) -> float:
    """Parse a time limit: `5400`, `90m`, `1h30m`, and SLURM's `1:30:00`, `90:00` and `0-01:30:00`."""
    number = r"\d+(?:\.\d+)?"
    units = rf"(?:({number})d(?:ays?)?)?(?:({number})h(?:ours?|rs?)?)?"
    units += rf"(?:({number})m(?:inutes?|ins?)?)?(?:({number})(?:s(?:econds?|ecs?)?))?"
    forms = (
        rf"()()()({number})",
        units,
        r"()(?:(\d+):)?(\d+):(\d\d)",
        r"(\d+)-(\d+)(?::(\d\d))?(?::(\d\d))?",
    )
    for form in forms:
        if match := re.fullmatch(form, re.sub(r"(?<!\d) | (?!\d)", "", text.lower())):
            parts = zip(match.groups(), (86400, 3600, 60, 1), strict=True)
            if total := sum(float(part or 0) * unit for part, unit in parts):
                return total
    raise BadSetting(
        f"bad time limit {brief(text)}: give seconds above 0, or 90m, 3h30m, H:MM:SS or D-HH:MM:SS"
    )
