"""The arrows point one way: from plugins and examples to the core's public names, and never back."""

import ast
import functools
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

REPOSITORY = Path(__file__).parents[2]
CORE = REPOSITORY / "core/hookloop"
PLUGINS = sorted(REPOSITORY.glob("plugins/*/hookloop_*"))
OUTSIDERS = [*PLUGINS, REPOSITORY / "examples", REPOSITORY / "benchmarks"]
PUBLIC_MODULES = ["hookloop", "hookloop.cli", "hookloop.data", "hookloop.testing"]


def nodes(*paths):
    files = [file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])]
    assert files, f"no source in {paths}"
    return [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]


def dotted(node):
    return (
        f"{dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "?")
    )


def imports(tree, package="itself"):
    """The full name of all that is imported, in functions too. Relative imports start at `package`."""
    for node in tree:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = ".".join(filter(None, [package if node.level else "", node.module]))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_public(name):
    """Whether a dotted name leads through the `__all__` of one of our packages."""
    modules = [*PUBLIC_MODULES, *(plugin.name for plugin in PLUGINS), "hookloop_lookahead"]
    module = max((each for each in modules if f"{name}.".startswith(f"{each}.")), key=len)
    rest = name.removeprefix(module).split(".")[1:]
    if module == "hookloop_lookahead":  # one file, which needs no __all__
        return not any(map(is_private, rest))
    return not rest or rest[0] in importlib.import_module(module).__all__


@functools.cache
def private_members():
    """Of the core's classes."""
    names = set()
    for node in nodes(CORE):
        if isinstance(node, ast.Attribute) and dotted(node.value) == "self":
            names.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            names |= {each.name for each in node.body if isinstance(each, ast.FunctionDef)}
            names |= {dotted(each.target) for each in node.body if isinstance(each, ast.AnnAssign)}
    return set(filter(is_private, names))


def trespasses(tree):
    """The private names of ours that the code uses: imported, or reached through an object."""
    ours = private_members()
    attributes = [node for node in tree if isinstance(node, ast.Attribute)]
    names = [*imports(tree), *map(dotted, attributes)]
    found = {name for name in names if name.startswith("hookloop") and not is_public(name)}
    found |= {dotted(node) for node in attributes if node.attr in ours and dotted(node.value) != "self"}
    for call in (node for node in tree if isinstance(node, ast.Call) and len(node.args) > 1):
        if dotted(call.func) in ("getattr", "setattr", "hasattr") and dotted(call.args[0]) != "self":
            found |= {getattr(call.args[1], "value", None)} & ours
    return found


@pytest.mark.parametrize("folder", OUTSIDERS, ids=lambda folder: folder.name)
def test_only_public_names_are_used_outside_the_core(folder):
    assert trespasses(nodes(folder)) == set()


@pytest.mark.parametrize(
    "code",
    [
        "from hookloop._api.run import Run",
        "from hookloop import _loop",
        "import hookloop.data._plan",
        "from hookloop.cli import importlib",
        "from hookloop_amp._plugin import Amp",
        "def later(): hookloop._plugins.registry.load()",
        "step._log.values",
        "getattr(step, '_log')",
    ],
)
def test_a_trespass_is_noticed(code):
    assert trespasses(list(ast.walk(ast.parse(code))))


@pytest.mark.parametrize("package", [CORE, *PLUGINS], ids=lambda package: package.name)
def test_no_package_imports_a_plugin_but_itself(package):
    found = {name.split(".")[0] for name in imports(nodes(package)) if name.startswith("hookloop_")}
    assert found <= {package.name}


def test_the_library_knows_no_plugin_by_name():
    """The command may, as `progress` is on by default. So may advice in a message."""
    library = [path for path in CORE.glob("_[a-z]*") if path.name != "_demo.py"]
    names = "|".join(plugin.name.removeprefix("hookloop_") for plugin in PLUGINS)
    texts = [str(node.value) for node in nodes(*library, CORE / "data") if isinstance(node, ast.Constant)]
    assert [text for text in texts if re.fullmatch(f"(hookloop[-_])?({names})([.:]\\S*)?", text)] == []


def test_the_command_uses_the_engine_as_any_program_would():
    attributes = [node for node in nodes(CORE / "cli") if isinstance(node, ast.Attribute)]
    reached = {dotted(node) for node in attributes if is_private(node.attr)}
    assert {name for name in reached if name.split(".")[-2] in ("engine", "run")} == set()
    assert [name for name in imports(nodes(CORE)) if "mock" in name] == []


@functools.cache
def members_of_torch():
    """The private attributes of the objects of torch's that we handle."""
    layer = torch.nn.LSTM(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    things = [layer, optimizer, torch.ones(1), DataLoader([]), layer.state_dict(), DistributedDataParallel]
    return {name for thing in things for name in dir(thing) if is_private(name)} - {"_values"} | {
        "_opt_called"
    }


def private_torch_names(tree):
    """`torch._foreach_*` are documented, and `_make`, `_fields` and `_replace` are a named tuple's."""
    attributes = [node for node in tree if isinstance(node, ast.Attribute)]
    names = {name for name in [*imports(tree), *map(dotted, attributes)] if name.startswith("torch.")}
    found = {name for name in names if any(map(is_private, name.split("."))) and "._foreach_" not in name}
    others = [node for node in attributes if dotted(node.value) != "self"]
    return found | {dotted(node) for node in others if node.attr in members_of_torch()}


@pytest.mark.parametrize("package", [CORE, *PLUGINS], ids=lambda package: package.name)
def test_private_names_of_torch_stay_in_one_module_of_each_package(package):
    files = [file for file in package.rglob("*.py") if file.stem.lstrip("_") != "torch_private"]
    assert private_torch_names(nodes(*files)) == set()


@pytest.mark.parametrize("code", ["torch._C._nn", "from torch._dynamo import config", "tensor._version"])
def test_a_private_name_of_torch_is_noticed(code):
    assert private_torch_names(list(ast.walk(ast.parse(code))))


@pytest.mark.slow
@pytest.mark.parametrize("module", ["hookloop", "hookloop.cli"])
def test_importing_does_not_load_torch(module):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert module in loaded.split()
    assert {"torch", "numpy"} & set(loaded.split()) == set()
