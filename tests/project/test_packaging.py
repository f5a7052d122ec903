"""Every documented way to install, done with the real pip, outside the checkout."""

import json
import math
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from sandbox import Sandbox, call

REPOSITORY = Path(__file__).parents[2]
PLUGINS = sorted(path.parent.name for path in REPOSITORY.glob("plugins/*/pyproject.toml"))
PARTS = {"hookloop": "core"} | {f"hookloop-{name}": f"plugins/{name}" for name in PLUGINS}
EXAMPLE = "examples/hookloop-lookahead"


def settings(folder):
    return tomllib.loads((REPOSITORY / folder / "pyproject.toml").read_text(encoding="utf-8"))


def project(folder):
    return settings(folder)["project"]


def needs(*folders):
    return [each for folder in folders for each in project(folder)["dependencies"]]


def pins(name):
    lines = (REPOSITORY / "requirements" / name).read_text(encoding="utf-8").splitlines()
    pairs = [line.split("==") for line in lines if "==" in line and not line.startswith("#")]
    return {canonicalize_name(name): Version(version) for name, version in pairs}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree's packages, committed to a repository of their own."""
    copy = tmp_path_factory.mktemp("source")
    for folder in ["core", "plugins", EXAMPLE]:
        shutil.copytree(REPOSITORY / folder, copy / folder)
    for name in ["pyproject.toml", "hookloop_bundled.pth", ".gitignore"]:
        shutil.copy(REPOSITORY / name, copy)
    call("git", "init", cwd=copy)
    call("git", "add", ".", cwd=copy)
    call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheels(source, tmp_path_factory):
    """By folder. Each is built from its source archive, so the archives are known to be complete."""
    built = {}
    for folder in [".", *PARTS.values()]:
        out = tmp_path_factory.mktemp("dist")
        build = [sys.executable, "-m", "hatchling", "build", "--directory", out, "--target"]
        call(*build, "sdist", cwd=source / folder)
        (archive,) = out.glob("*.tar.gz")
        call("tar", "xf", archive, cwd=out)
        call(*build, "wheel", cwd=out / archive.name.removesuffix(".tar.gz"))
        (built[folder],) = out.glob("*.whl")
    return built


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


def assert_main_job_runs(sandbox, *options):
    output = sandbox.engine("run", "--plugin", "amp", "--device", "cpu", "--set", "max_updates=2", *options)
    (metrics,) = sandbox.folder.glob("runs/*/metrics.jsonl")
    last = json.loads(metrics.read_text().splitlines()[-1])
    assert last["kind"] == "epoch"
    assert math.isfinite(last["train/loss"])
    assert math.isfinite(last["dev/loss"])
    return output


def location(sandbox, package):
    return Path(sandbox.python(f"import importlib.util as u; print(u.find_spec({package!r}).origin)")).parent


@pytest.mark.slow
def test_a_sandbox_sees_nothing_of_this_checkout(sandbox, wheels):
    sandbox.lend(needs("."))
    seen = sandbox.python(
        "import importlib.metadata as m, pkgutil\n"
        "print(*(each.name for each in [*m.distributions(), *pkgutil.iter_modules()]))\n"
        "print(*m.entry_points().groups)"
    ).split()
    assert "torch" in seen
    assert not [name for name in seen if name.startswith("hookloop") or name == "pytest"]
    assert "No matching distribution found for hookloop" in sandbox.install(wheels["plugins/amp"], status=1)


@pytest.mark.slow
def test_the_main_job_runs_from_the_root(sandbox, source):
    sandbox.lend(needs("."))
    sandbox.install(source)
    assert location(sandbox, "hookloop_amp") == sandbox.site / "hookloop_bundled/hookloop_amp"
    assert_main_job_runs(sandbox)


@pytest.mark.slow
def test_the_main_job_runs_from_a_git_url(sandbox, source):
    sandbox.lend(needs("."))
    sandbox.install(f"git+{source.as_uri()}")
    assert_main_job_runs(sandbox)


@pytest.mark.slow
def test_the_main_job_runs_from_the_subdirectories_of_a_git_url(sandbox, source):
    sandbox.lend(needs("core", "plugins/amp"))
    sandbox.install(*(f"git+{source.as_uri()}#subdirectory={each}" for each in ["core", "plugins/amp"]))
    assert_main_job_runs(sandbox)


@pytest.mark.slow
def test_the_main_job_runs_from_wheels(sandbox, wheels):
    sandbox.lend(needs(*PARTS.values()))
    sandbox.install(*(wheels[folder] for folder in PARTS.values()))
    assert sandbox.distributions().keys() == PARTS.keys()
    assert_main_job_runs(sandbox)


@pytest.mark.slow
def test_the_main_job_runs_with_the_core_and_amp_alone(sandbox, source):
    sandbox.lend(needs("core", "plugins/amp"))
    sandbox.install(source / "core", source / "plugins/amp")
    assert "ModuleNotFoundError" in sandbox.python("import hookloop_progress", status=1)
    assert_main_job_runs(sandbox)


# The tests above train with amp alone.
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PLUGINS if name != "amp"])
def test_a_plugin_loads_with_only_what_it_declares(sandbox, wheels, name):
    folder = f"plugins/{name}"
    sandbox.lend(needs("core", folder))
    sandbox.install(wheels["core"], wheels[folder])
    loaded = sandbox.python(
        "import importlib.metadata as m\n"
        "points = m.entry_points(group='hookloop') + m.entry_points(group='hookloop.commands')\n"
        "print(*(each.load().name for each in points))"
    )
    groups = project(folder)["entry-points"]
    declared = [*groups.get("hookloop", ()), *groups.get("hookloop.commands", ())]
    assert sorted(loaded.splitlines()[-1].split()) == sorted(declared)


@pytest.mark.slow
def test_the_root_satisfies_a_third_party(sandbox, source, wheels):
    assert "hookloop" in [Requirement(each).name for each in needs(EXAMPLE)]
    sandbox.lend(needs(".", EXAMPLE))
    sandbox.install(wheels["."])
    sandbox.install(source / EXAMPLE)
    assert sandbox.distributions()["hookloop"].version == project(".")["version"]
    # The root is installed without its extras, and the list must not mind that.
    listed = sandbox.engine("plugins").split()
    assert {"lookahead", *project(".")["entry-points"]["hookloop"]} <= set(listed)


@pytest.mark.slow
def test_the_root_names_the_extra_that_a_tracker_needs(sandbox, wheels):
    sandbox.lend(needs("."))
    sandbox.install(wheels["."])
    code = """if True:
        import os, torch, hookloop
        recipe = hookloop.Recipe(model=torch.nn.Linear(1, 1), step=lambda model, batch: None)
        for name in ("mlflow", "wandb"):
            os.mkdir(name)  # a folder of runs, which Python would import
            try:
                hookloop.Engine(recipe, plugins=[name])
            except hookloop.EngineError as error:
                print(error)"""
    output = sandbox.python(code)
    assert "extra [mlflow]" in output and "extra [wandb]" in output


@pytest.mark.slow
def test_the_root_and_the_parts_share_no_file_and_uninstall_cleanly(sandbox, wheels):
    sandbox.lend(needs("."))
    empty = sandbox.files()
    sandbox.install(wheels["."])
    root = {path: path.read_bytes() for path in sandbox.files()}

    sandbox.install(wheels["plugins/amp"], wheels["plugins/progress"])
    assert location(sandbox, "hookloop_amp") == sandbox.site / "hookloop_amp"
    assert_main_job_runs(sandbox)

    sandbox.pip("uninstall", "--yes", "hookloop-amp", "hookloop-progress")
    assert {path: path.read_bytes() for path in sandbox.files()} == root
    assert location(sandbox, "hookloop_amp") == sandbox.site / "hookloop_bundled/hookloop_amp"

    sandbox.install(wheels["plugins/amp"])
    amp = sandbox.files() - root.keys()
    sandbox.pip("uninstall", "--yes", "hookloop")
    assert sandbox.files() == empty | amp


@pytest.mark.slow
def test_an_editable_root_follows_the_source(sandbox, source):
    sandbox.lend(needs("."))
    sandbox.install("--editable", source)
    for name, folder in PARTS.items():
        package = name.replace("-", "_")
        assert location(sandbox, package) == source / folder / package


@pytest.mark.slow
def test_wheels_hold_every_file_of_their_packages(wheels):
    def contents(wheel):
        with zipfile.ZipFile(wheel) as archive:
            return {name for name in archive.namelist() if not name.split("/")[0].endswith(".dist-info")}

    bundle = {"hookloop_bundled.pth"}
    for name, folder in PARTS.items():
        package = REPOSITORY / folder / name.replace("-", "_")
        paths = [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
        files = {path.relative_to(package.parent).as_posix() for path in paths}
        assert f"{package.name}/py.typed" in files
        assert contents(wheels[folder]) == files
        bundle |= files if folder == "core" else {f"hookloop_bundled/{each}" for each in files}
    assert contents(wheels["."]) == bundle


@pytest.mark.parametrize(("name", "folder"), PARTS.items())
def test_the_root_repeats_a_part_s_metadata(name, folder):
    root, part = project("."), project(folder)
    assert part["name"] == name
    assert root["version"] == part["version"] + "+all"
    assert root["requires-python"] == part["requires-python"]
    assert settings(".")["build-system"] == settings(folder)["build-system"]
    assert part.get("optional-dependencies", {}).items() <= root["optional-dependencies"].items()
    assert (folder == "core") != (f"hookloop>={part['version']}" in part["dependencies"])


def test_the_root_is_the_sum_of_the_parts():
    root, core = project("."), project("core")
    for key in ["name", "description", "scripts"]:
        assert root[key] == core[key]

    points = {}
    for folder in PARTS.values():
        for group, targets in project(folder).get("entry-points", {}).items():
            points.setdefault(group, {}).update(targets)
    assert root["entry-points"] == points

    # The trackers are heavy, so what their plugins require are extras of the root.
    third_party = {each for each in needs(*PARTS.values()) if Requirement(each).name != "hookloop"}
    heavy = [each for name in PLUGINS for each in root["optional-dependencies"].get(name, ())]
    assert {*root["dependencies"], *heavy} == third_party


def test_the_pins_fit_the_declared_ranges_and_the_oldest_are_their_floors():
    root = project(".")
    extras = [each for extra in root["optional-dependencies"].values() for each in extra]
    floors, pinned = {}, pins("pinned.txt")
    for requirement in map(Requirement, root["dependencies"] + extras):
        (bound,) = requirement.specifier
        assert bound.operator == ">=", "published ranges stay open"
        assert pinned[requirement.name] in requirement.specifier
        floors[requirement.name] = Version(bound.version)
    assert pins("oldest.txt") == floors
