"""log.txt, starts.jsonl and the copies of the recipe."""

import logging
import platform
import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch

from command import engine, json_lines, write_recipe

FAILS = """
def step(model, batch):
    raise ValueError("première\\nseconde")
"""


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))


def starts():
    return [entry for entry in json_lines("run/starts.jsonl") if entry["kind"] == "start"]


def log_lines():
    lines = Path("run/log.txt").read_text("utf-8").splitlines()
    return [re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (.*)", line)[1] for line in lines]


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


def test_each_start_is_recorded_and_the_environment_is_not(monkeypatch):
    monkeypatch.setenv("A_TOKEN", "hush-hush")
    recipe, began = write_recipe(".", name="é 1.py"), datetime.now(UTC).replace(microsecond=0)
    shown = engine("run", recipe, "--run-dir", "run", "--device", "cpu").stderr
    shown += engine("run", "run", "--set", "epochs=3").stderr
    assert log_lines() == shown.splitlines()

    entries = json_lines("run/starts.jsonl")
    assert [(each["kind"], each["step"], each.get("state")) for each in entries] == [
        ("start", 0, None),
        ("end", 10, "done"),
        ("start", 10, None),
        ("end", 15, "done"),
    ]
    first = entries[0]
    assert began <= datetime.fromisoformat(first["time"]) <= datetime.now(UTC)
    assert first["command"].endswith(" run 'é 1.py' --run-dir run --device cpu")
    assert (first["device"], first["git"], first["directory"]) == ("cpu", None, str(Path.cwd()))
    assert {"python": platform.python_version(), "torch": torch.__version__}.items() < first[
        "versions"
    ].items()
    assert "hookloop" in first["versions"]
    (copy,) = Path("run/recipes").iterdir()
    assert copy == Path("run", first["recipe_copy"]) and copy.read_bytes() == recipe.read_bytes()
    assert not any(b"hush-hush" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert logging.getLogger("hookloop").handlers[1:] == []


@pytest.mark.slow
def test_the_commit_is_the_recipes_and_only_tracked_files_make_it_dirty():
    recipe = write_recipe("project")
    git("init", "project")
    engine("run", recipe, "--run-dir", "run")
    git("-C", "project", "add", ".")
    git("-C", "project", "commit", "-m", "A recipe")
    Path("project/notes").touch()
    engine("run", "run", "--set", "epochs=3")
    write_recipe("project", "# more")
    engine("run", "run", "--set", "epochs=4")
    commit = git("-C", "project", "rev-parse", "HEAD")
    assert [tuple(each["git"].values()) for each in starts()] == [
        (None, False),
        (commit, False),
        (commit, True),
    ]


def test_a_changed_recipe_is_reported_until_it_has_trained():
    original = write_recipe(".").read_bytes()

    def warned(*flags, status=0):
        log = engine("run", "tiny.py", "--run-dir", "run", *flags, status=status).stderr
        return re.findall(r"recipe file has changed.*diff (\S+) \S+tiny.py", log)

    assert not warned()
    write_recipe(".", FAILS)
    (copy,) = warned()
    assert Path(copy).read_bytes() == original
    assert warned("--set", "epochs=3", status=1) == [copy]
    write_recipe(".")
    assert not warned("--set", "epochs=3")
    write_recipe(".", "# more")
    assert warned("--set", "epochs=4") and not warned("--set", "epochs=5")
    assert len(list(Path("run/recipes").iterdir())) == 3


def test_the_copy_is_what_ran_though_the_file_is_edited_while_the_recipe_is_built():
    ran = write_recipe(".", "Path(__file__).write_text('edited')").read_bytes()
    engine("run", "tiny.py", "--run-dir", "run")
    assert Path("run", starts()[0]["recipe_copy"]).read_bytes() == ran


def test_a_modules_file_is_copied_too():
    source = write_recipe(".", name="recorded_module.py").read_bytes()
    engine("run", "recorded_module:recipe", "--run-dir", "run")
    assert Path("run", starts()[0]["recipe_copy"]).read_bytes() == source


def test_a_failure_is_in_the_log_and_the_record():
    shown = engine("run", write_recipe(".", FAILS), "--run-dir", "run", status=1).stderr
    assert log_lines() == shown.splitlines() and "Traceback" in shown
    end = json_lines("run/starts.jsonl")[-1]
    assert (end["state"], end["reason"]) == ("failed", "ValueError: première")


def test_a_line_that_a_kill_cut_short_spoils_no_other():
    engine("run", write_recipe("."), "--run-dir", "run")
    with open("run/starts.jsonl", "a") as file:
        file.write('{"kind": "sta')
    engine("run", "run", "--set", "epochs=3")
    assert Path("run/starts.jsonl").read_text().splitlines()[3].startswith('{"kind": "start", "time"')


def test_a_record_that_cannot_be_written_does_not_end_the_run():
    for name in ("log.txt", "starts.jsonl"):
        Path("run", name).mkdir(parents=True)
    assert "could not write" in engine("run", write_recipe("."), "--run-dir", "run").stderr
    assert json_lines("run/metrics.jsonl")[-1]["epoch"] == 2
