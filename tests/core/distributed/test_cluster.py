"""What a scheduler and a network do to a job, on loopback."""

import re
from pathlib import Path

import pytest
import torch

from command import engine, refusal, saved_step, write_recipe
from hookloop import Engine, EngineError, Recipe
from hookloop._distributed.process_group import collective_errors
from tests.core.cli.test_cli_ranks import TROUBLE, torchrun, two_ranks

SLOW_RANK = """
def step(model, batch):
    time.sleep(8 * int(os.environ["RANK"]))
"""


def test_several_tasks_of_srun_are_refused_unless_each_is_meant_to_be_alone(tmp_path, monkeypatch):
    recipe = Recipe(model=torch.nn.Linear(1, 1), step=lambda model, batch: None)
    monkeypatch.setenv("SLURM_NTASKS", "4")  # as in a batch script, which is one process
    Engine(recipe)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    message = refusal("run", write_recipe(tmp_path), "--run-dir", tmp_path / "run", status=1)
    assert "4 tasks" in message and "torchrun" in message and not (tmp_path / "run").exists()
    with pytest.raises(EngineError, match="WORLD_SIZE=1"):
        Engine(recipe)
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert Engine(recipe).run.world_size == 1


@pytest.mark.parametrize("minutes", ["2h", "0", "nan", "1e99"])
def test_a_bad_timeout_is_refused(minutes, tmp_path, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "HOOKLOOP_TIMEOUT_MINUTES": minutes}.items():
        monkeypatch.setenv(name, value)
    output = engine("run", write_recipe(tmp_path), "--device=cpu", status=1).output
    assert "HOOKLOOP_TIMEOUT_MINUTES must be" in output


def test_a_backend_s_own_error_is_shown_and_no_other_rank_is_blamed(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 3)
    with pytest.raises(EngineError) as caught, collective_errors():
        raise torch.distributed.DistBackendError("NCCL error: invalid usage\nDuplicate GPU detected")
    assert "Duplicate GPU detected" in str(caught.value) and "lost contact" not in str(caught.value)


@pytest.mark.slow
def test_the_timeout_is_a_setting_that_its_error_names(tmp_path):
    command = ["run", write_recipe(tmp_path, SLOW_RANK), "--device=cpu", "--run-dir", tmp_path / "run"]
    statuses, logs = two_ranks(tmp_path, *command, HOOKLOOP_TIMEOUT_MINUTES="0.09")
    assert statuses == [1, 1] and re.search("waited too long.*HOOKLOOP_TIMEOUT_MINUTES", logs[0]), logs


@pytest.mark.slow
def test_a_wrong_interface_is_explained(tmp_path):
    command = ["run", write_recipe(tmp_path), "--device=cpu", "--run-dir", tmp_path / "run"]
    statuses, logs = two_ranks(tmp_path, *command, GLOO_SOCKET_IFNAME="absent0")
    assert statuses == [1, 1] and "set GLOO_SOCKET_IFNAME" in logs[0] and "absent0" in logs[0], logs


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torchrun has no --signals-to-handle")
def test_with_the_options_of_the_docs_a_warning_to_torchrun_saves(tmp_path):
    docs = (Path(__file__).parents[3] / "docs" / "ranks.md").read_text()
    option = re.search(r"--signals-to-handle \S+", docs)[0].split()
    _, log = torchrun(tmp_path, write_recipe(tmp_path, TROUBLE), *option, LAUNCHER="1")
    (run_dir,) = tmp_path.glob("runs/*")
    assert saved_step(run_dir) == 7 and "stopped by SIGUSR1" in log and "is gone" not in log, log
