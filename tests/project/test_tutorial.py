"""The tutorial's commands and the README's recipe work as they are printed."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from command import engine

ROOT = Path(__file__).parents[2]
TORCHRUN = "-m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"

pytestmark = pytest.mark.slow


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.MULTILINE | re.DOTALL
    )


def write_script(page, name):
    script = "\n".join(block for block in blocks(page, "python") if block.startswith(f"# {name}\n"))
    Path(name).write_text(script, "utf-8")
    return script


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = write_script("docs/tutorial.md", "circle.py")
    for program, *arguments in map(shlex.split, "".join(blocks("docs/tutorial.md", "sh")).splitlines()):
        launcher = TORCHRUN.split() if program == "torchrun" else ["-m", "hookloop"]
        done = subprocess.run(
            [sys.executable, *launcher, *arguments], capture_output=True, text=True, timeout=200
        )
        assert (done.returncode == 0) != ("--time-limit" in arguments), done.stderr
    assert '"epoch": 45' in Path("runs/long/metrics.jsonl").read_text().splitlines()[-1]
    exec(script + blocks("docs/tutorial.md", "py")[0], names := {})
    inside, outside = names["model"](names["torch"].tensor([[0.0, 0.0], [2.0, 2.0]])).argmax(1)
    assert (inside, outside) == (1, 0)


def test_the_readmes_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_script("README.md", "recipe.py")
    (command,) = re.findall(r"^engine (run recipe.py .*)", "".join(blocks("README.md", "sh")), re.MULTILINE)
    engine(*command.split())
    assert '"epoch": 3' in Path("runs/first/metrics.jsonl").read_text().splitlines()[-1]
