"""The options of a function or a class, and typing a value by an option's annotation."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import inspect
import json
import math
import sys
import tomllib
import types
import typing
from collections import abc
from pathlib import Path, PurePath
from typing import Any, Literal

from ._console import BadSetting
from ._core import suggest
from ._limits import TOO_DEEP, brief, require_within_limits

REQUIRED = inspect.Parameter.empty
_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}
_SEQUENCES = (list, tuple, set, frozenset, abc.Sequence, abc.Collection)
_WORDS = {
    types.NoneType: "none",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
}


class Text(str):
    """A value from a flag. Unlike a config's string, it does not say that it is a string."""


@dataclasses.dataclass
class Option:
    """One keyword of a recipe's function, a plugin or `Checkpoints`."""

    kind: Any = Any
    default: Any = None
    help: str = ""
    per_run: bool = False
    """Whether a branch does not inherit it."""


def options_of(target: Any) -> dict[str, Option]:
    """The keywords that a function or a class takes. `**` stands for any other."""
    fields = {f.name: f for f in dataclasses.fields(target)} if dataclasses.is_dataclass(target) else {}
    options = {}
    for name, parameter in inspect.signature(target).parameters.items():
        default, field = parameter.default, fields.get(name)
        if field and callable(field.default_factory):
            default = field.default_factory()
        kind = _annotated(parameter.annotation, target) or _like(default)
        if parameter.kind is parameter.VAR_KEYWORD:
            options["**"] = Option(kind)
        elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            notes = field.metadata if field else {}
            options[name] = Option(kind, default, notes.get("help", ""), notes.get("per_run", False))
    return options


def _annotated(annotation: Any, target: Any) -> Any:
    """Resolve one annotation. Another of the same target may name what only a type checker imports."""
    if isinstance(annotation, str):
        scope = {**vars(typing), "torch": sys.modules.get("torch"), "Path": Path}
        scope |= vars(sys.modules.get(getattr(target, "__module__", ""), typing))
        try:
            holder = types.SimpleNamespace(__annotations__={"": annotation})
            return typing.get_type_hints(holder, scope)[""]
        except (NameError, AttributeError, SyntaxError, TypeError):
            return None
    return None if annotation is REQUIRED else annotation


def _like(default: Any) -> Any:
    """The type that an option without an annotation takes, going by its default."""
    if default is None or default is REQUIRED:
        return Any
    if type(default) is int:
        return int | float  # as in `dropout=0`
    return type(default)


def typed(key: str, value: Any, option: Option) -> Any:
    """A flag's text or a config's value, as the type that the option wants."""
    require_within_limits(key, value)
    choices = [c for kind in _members(option.kind) for c in _choices(kind) if isinstance(c, str)]
    if key.endswith("dtype") and isinstance(value, str) and value not in choices:
        value = _dtype_name(value)
    try:
        converted = _convert(value, option.kind)
    except RecursionError:
        raise BadSetting(f"{key} {TOO_DEEP}") from None
    except ValueError:
        wanted = accepted_values(option.kind)
        if not wanted:
            raise BadSetting(f"{key} takes a Python object; give it in the recipe") from None
        hint = suggest(str(value), choices)
        hint = hint if hint.endswith("?") else ""
        raise BadSetting(f"bad value {brief(value)} for {key}: it takes {wanted}{hint}") from None
    require_within_limits(key, converted)
    return converted


def _convert(value: Any, kind: Any) -> Any:
    # The narrowest member of a union first: everything is text, and every whole number is a number.
    order = {Literal: 0, types.NoneType: 1, int: 2, float: 3, bool: 4, Path: 7, str: 8}
    members = _members(kind)
    for member in sorted(members, key=lambda each: order.get(typing.get_origin(each) or each, 6)):
        with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError):
            found = _scalar(value, member) if _is_scalar(member) else _container(value, member)
            if not (member is int and abs(found) >= 2**63 and {float, str} & set(members)):
                return found
    raise ValueError


def _members(kind: Any) -> list[Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return [member for each in arguments for member in _members(each)]
    return _members(arguments[0]) if origin is typing.Annotated else [kind]


def _is_scalar(kind: Any) -> bool:
    return (typing.get_origin(kind) or kind) not in (*_SEQUENCES, dict, abc.Mapping)


def _is(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def _choices(kind: Any) -> dict[Any, Any]:
    if typing.get_origin(kind) is Literal:
        return {plain(choice): choice for choice in typing.get_args(kind)}
    return {plain(member): member for member in kind} if _is(kind, enum.Enum) else {}


def _scalar(value: Any, kind: Any) -> Any:
    word = str(value).strip().lower()
    if kind in (Any, object):
        return _guess(value)
    if choices := _choices(kind):
        spelt = {str(name).lower(): choice for name, choice in choices.items()}
        spelt = {_dtype_name(name): choice for name, choice in spelt.items()} | spelt
        return choices[value] if value in choices else spelt[word if word in spelt else _dtype_name(word)]
    if kind is types.NoneType and word in ("none", "null"):
        return None
    if kind is bool:
        return _BOOLEANS[word]
    if kind is int:
        with contextlib.suppress(ValueError):
            return int(word)
        if float(word).is_integer():  # 1e6
            return int(float(word))
    if kind is float and not math.isnan(float(word)):
        return float(word)
    torch = sys.modules.get("torch")  # it has been imported if an annotation names it
    if torch and kind is torch.dtype and isinstance(dtype := vars(torch)[_dtype_name(word)], torch.dtype):
        return dtype
    if _is(kind, PurePath) and isinstance(value, str):
        return Path(value).expanduser().absolute()
    if kind is str and isinstance(value, str):
        return str(value)
    raise ValueError


def _container(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    parsed = _literal(value) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else value
    if origin not in _SEQUENCES:
        if not isinstance(parsed, dict):
            raise ValueError
        keys, values = arguments or (str, Any)
        return {_convert(key, keys): _convert(item, values) for key, item in parsed.items()}
    if isinstance(parsed, str):  # a,b or (a, b) or [a, b]
        text = parsed.strip()
        text = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
        parsed = [Text(item.strip().strip("'\"")) for item in text.split(",") if item.strip()]
    items = parsed if isinstance(parsed, list) else [parsed]
    fixed = origin is tuple and arguments and arguments[-1] is not ...
    kinds = arguments if fixed else [arguments[0] if arguments else Any] * len(items)
    items = [_convert(item, each) for item, each in zip(items, kinds, strict=True)]
    return tuple(items) if inspect.isabstract(origin) else origin(items)


def _guess(value: Any) -> Any:
    """The value of an option that has neither an annotation nor a default."""
    if isinstance(value, dict):
        return {key: _guess(item) for key, item in value.items()}
    if isinstance(value, Text):
        if value.lower() in ("true", "false", "none"):
            return _BOOLEANS.get(value.lower())
        with contextlib.suppress(ValueError):
            return _convert(value, int if value.lstrip("+-").replace("_", "").isdigit() else float)
        return _literal(value) if value[:1] in ("[", "{") else str(value)
    return None if value == "none" else value


def _literal(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return tomllib.loads(f"value = {text}")["value"]
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return str(text)


def _dtype_name(word: str) -> str:
    word = word.removeprefix("torch.")
    return _DTYPES.get(word.lower(), word)


def accepted_values(kind: Any) -> str:
    """What can be typed for an annotation, in words. Empty when nothing can."""
    words: list[str] = []
    for member in _members(kind):
        if choices := _choices(member):
            words += [str(choice).lower() if isinstance(choice, bool) else str(choice) for choice in choices]
        elif not _is_scalar(member):
            if all(accepted_values(each) for each in typing.get_args(member) if each is not ...):
                words.append("a list" if (typing.get_origin(member) or member) in _SEQUENCES else "a table")
        elif _is(member, PurePath):
            words.append("a path")
        elif member is Any or getattr(member, "__name__", "") == "dtype":
            words.append("any value" if member is Any else "a dtype")
        elif member in _WORDS and not (member is int and float in _members(kind)):
            words.append(_WORDS[member])
    if words == ["none"]:  # an optional Python object
        return ""
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def plain(value: Any) -> Any:
    """A value as TOML holds it, so that `typed` gives it back. An object leaves only its name."""
    if isinstance(value, enum.Enum):
        return plain(value.value) if isinstance(value.value, str) else value.name
    if value is None:
        return "none"
    if isinstance(value, str | PurePath):
        return str(value)
    if isinstance(value, bool | int | float):
        return float(value) if isinstance(value, float) else value  # numpy's float64 is a subclass
    if isinstance(value, abc.Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in (sorted(value, key=str) if isinstance(value, abc.Set) else value)]
    if type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
