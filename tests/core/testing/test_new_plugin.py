import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from hookloop.cli import main

RECIPE = """
import torch
from hookloop import Recipe

def recipe():
    return Recipe(model=torch.nn.Linear(2, 1), step=lambda m, x: m(x).sum(), train_data=[torch.ones(2)] * 4)
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def engine(*arguments):
    return CliRunner().invoke(main, arguments)


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=200, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_package_installs_runs_and_passes_the_kit_and_its_own_tests(tmp_path, monkeypatch):
    written = engine("new-plugin", "Grad-spy")
    assert (
        "pip install -e ./hookloop-Grad-spy\n" in written.output
        and "run --plugin Grad-spy\n" in written.output
    )
    site = tmp_path / "site"
    offline = ["--no-build-isolation", "--no-deps", "--no-index"]
    python("-m", "pip", "install", *offline, "--target", site, "./hookloop-Grad-spy")
    assert (site / "hookloop_grad_spy" / "py.typed").exists()
    tested = python(
        "-m", "pytest", "tests", cwd="hookloop-Grad-spy", env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert "2 passed" in tested

    monkeypatch.syspath_prepend(site)
    assert "Grad-spy: 14 ok, 0 failed" in engine("check", "Grad-spy", "--observer", "--ranks").output
    Path("tiny.py").write_text(RECIPE)
    ran = engine("run", "tiny.py", "--plugin", "Grad-spy", "--set", "Grad-spy.every=2", "--run-dir", "out")
    assert ran.exit_code == 0, ran.output
    steps = [line for line in Path("out/metrics.jsonl").read_text().splitlines() if '"step",' in line]
    assert ["largest_weight" in line for line in steps] == [True, False, True, False]
    assert "already installed" in engine("new-plugin", "grad_spy").output


@pytest.mark.parametrize(
    ("given", "name", "target"),
    [
        ("spy", "spy", "hookloop_spy:Spy"),
        ("loss_spy", "loss_spy", "hookloop_loss_spy:LossSpy"),
        ("LoRA", "LoRA", "hookloop_lora:LoRA"),
        ("hookloop-spy", "spy", "hookloop_spy:Spy"),
        ("class", "class", "hookloop_class:Class"),
        ("none", "none", "hookloop_none:NonePlugin"),
        ("step", "step", "hookloop_step:StepPlugin"),
        ("8bit", "8bit", "hookloop_8bit:Plugin8bit"),
    ],
)
def test_odd_names_give_valid_code(given, name, target):
    assert engine("new-plugin", given).exit_code == 0
    folder, (package, kind) = Path(f"hookloop-{name}"), target.split(":")
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"hookloop": {name: target}}
    assert runpy.run_path(str(folder / package / "__init__.py"))[kind](every=2).name == name
    compile((folder / "tests" / f"test_{package}.py").read_text(), "test", "exec")


@pytest.mark.parametrize(
    "name",
    ["", "a/b", "../up", "a\\b", "a.b", "a b", 'a"', "$x", "é", "a-", "_a", "a\n", "hookloop-", "x" * 300],
)
def test_a_name_that_cannot_work_is_refused_and_nothing_is_written(name, tmp_path):
    result = engine("new-plugin", name)
    assert result.exit_code == 1 and f"{name!r} cannot name a plugin" in result.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["amp", "GradClip", "inspect", "checkpoints"])
def test_a_name_that_is_taken_is_refused(name, tmp_path):
    result = engine("new-plugin", name)
    assert result.exit_code == 1 and "choose another name" in result.output
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten():
    Path("hookloop-spy").mkdir()
    Path("hookloop-spy/README.md").write_text("mine")
    result = engine("new-plugin", "spy")
    assert result.exit_code == 1 and "hookloop-spy already exists" in result.output
    assert [path.read_text() for path in Path("hookloop-spy").iterdir()] == ["mine"]


def test_a_failed_write_leaves_no_half_of_a_package(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "touch", full)
    assert "cannot write hookloop-spy: No space left on device" in engine("new-plugin", "spy").output
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_it_is_instant_since_torch_is_not_imported():
    python(
        "-c",
        "import sys; sys.modules['torch'] = None; import hookloop.cli as c; c.main(['new-plugin', 'spy'])",
    )
    assert Path("hookloop-spy/pyproject.toml").exists()
