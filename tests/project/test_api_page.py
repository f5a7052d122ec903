"""docs/api.md has every public name with its true signature, and no other."""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

import click
import pytest

ROOT = Path(__file__).parents[2]
MODULES = ["hookloop", "hookloop.data", "hookloop.cli", "hookloop.testing"]
MODULES += sorted(path.name for path in ROOT.glob("plugins/*/hookloop_*"))
# The engine makes these, so their members are public and their constructors are not.
HANDED_OUT = {"Run", "Step", "Event", "Job"}
WITH_MEMBERS = {"Engine", "Batches", "Mix", "EngineAware", *HANDED_OUT}


def shown(parameter):
    """A parameter without its annotation. A default that is no literal is shown as three dots."""
    default = parameter.default
    if default is not parameter.empty and not isinstance(default, int | float | str | tuple | None):
        default = type("Dots", (), {"__repr__": lambda self: "..."})()
    return parameter.replace(annotation=parameter.empty, default=default)


def signature(name, thing):
    parameters = [shown(each) for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    return f"{name}{inspect.Signature(parameters)}".replace("'", '"')


def entries(module):
    for name in module.__all__:
        thing = getattr(module, name)
        kinds = (enum.Enum, Exception)
        is_plain = isinstance(thing, click.Command) or (inspect.isclass(thing) and issubclass(thing, kinds))
        yield name if is_plain or name in {"hookimpl", "EngineAware", *HANDED_OUT} else signature(name, thing)
        fields = [each.name for each in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        for member in {*vars(thing), *fields} if name in WITH_MEMBERS else ():
            if not member.startswith("_"):
                value, label = getattr(thing, member, None), f"{name}.{member}"
                yield signature(label, value) if inspect.isfunction(value) else label


def documented():
    """The code in the first column of the page's tables, by the heading of its module."""
    found, module = {}, None
    for line in (ROOT / "docs/api.md").read_text("utf-8").splitlines():
        if heading := re.fullmatch(r"## `(.+)`|## (Plugins)", line):
            module = heading[1]
        elif line.startswith("| `"):
            for entry in re.findall(r"`(.+?)`", line.split(" | ")[0]):
                owner, entry = (module, entry) if module else entry.split(".", 1)
                found.setdefault(owner, set()).add(entry)
    return found


@pytest.mark.parametrize("name", MODULES)
def test_the_page_lists_the_modules_names_and_signatures(name):
    assert documented()[name] - {"Engine.run"} == set(entries(importlib.import_module(name)))


def test_the_page_lists_no_other_module():
    assert sorted(documented()) == sorted(MODULES)
