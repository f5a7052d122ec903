"""What the command shows of names and of files that it may not use."""

import os
import subprocess
import sys

import pytest

from command import engine, refusal, write_recipe

NAME = "a\x1b[2J\x9b\rb\nError: c\u2028é"


def test_control_characters_in_names_are_spelt_out(tmp_path):
    more = f"""
        def recipe():
            named = lambda model, batch: {{"loss": step(model, batch), {NAME!r}: torch.tensor(7.0)}}
            return base(step=named, eval_data={{{NAME!r}: Batches(items(3))}}, epochs=1)
    """
    recipe = write_recipe(tmp_path, more)
    for flags in ([], ["--no-plugin", "progress"]):
        log = engine("run", recipe, "--run-dir", tmp_path / str(len(flags)), *flags).output
        assert r"a\x1b[2J\x9b\rb\nError: c\u2028é" in log
        assert all(line.isprintable() and not line.startswith("Error") for line in log.split("\n"))
    assert "\x1b" not in refusal("eval", tmp_path / "0", "--data", "other")


@pytest.mark.slow
@pytest.mark.parametrize("closed", ["work/tiny.py", "work", "run"])
def test_a_file_without_permission_is_one_line(tmp_path, closed):
    write_recipe(tmp_path / "work")
    (tmp_path / "run").mkdir()
    (tmp_path / closed).chmod(0o400 if closed == "run" else 0)
    # Root ignores file modes, unless it gives that right up.
    plain = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    words = ["--run-dir", "run"] if closed == "run" else ["work/tiny.py"]
    command = [*plain, sys.executable, "-m", "hookloop", "run", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    (tmp_path / closed).chmod(0o700)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("Error: ") and line.endswith("Permission denied")


def test_an_absurdly_long_name_is_cut_short():
    assert len(refusal("run", "x" * 5000 + ".py", status=1)) < 200


def test_a_file_that_the_recipe_cannot_open_keeps_its_traceback(tmp_path):
    recipe = write_recipe(tmp_path, "def recipe(): open('no such corpus')")
    assert "tiny.py" in engine("run", recipe, "--run-dir", tmp_path / "run", status=1).output
