"""The command under torchrun, on loopback."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from command import checkpoints, engine, json_lines, launched, saved_step, weights, write_recipe
from kit import assert_same_weights

pytestmark = pytest.mark.slow

TROUBLE = """
class Trouble:
    name = "trouble"

    @hookimpl
    def pre_step(self, run, step):
        if (run.rank, run.epoch, step.mode, step.index) == (1, 2, "train", 0):
            if "RAISE" in os.environ:
                raise ValueError("only on this rank")
            if "LAUNCHER" in os.environ:
                os.kill(os.getppid(), signal.SIGUSR1)
                deadline = time.monotonic() + 60
                while not run._state.requests.stop and time.monotonic() < deadline:
                    time.sleep(0.05)
            if "SIGNAL" in os.environ and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
                os.kill(os.getpid(), getattr(signal, os.environ["SIGNAL"]))


def recipe(dev: str = "batches"):
    rows = [{"x": item["x"][:2], "x_len": 2, "seq_tag": "same"} for item in items(7)]
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    data = {
        "batches": Batches(items(7), max_seqs=2),
        "unsharded": DataLoader(rows),
        "sampler": DataLoader(rows, sampler=torch.utils.data.DistributedSampler(rows, world_size, rank)),
        "equal tags": DataLoader(rows[:6][rank::world_size]),
    }
    return base(eval_data=data[dev], plugins=[Trouble()])
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_ranks(folder, *args, **env):
    """Each rank's exit status and output. They get torchrun's variables, without the cost of starting it."""
    env |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                launched(*args, log=folder / f"{rank}.log", RANK=rank, LOCAL_RANK=rank, **env)
            )
            for rank in "01"
        ]
        for process in ranks:
            process.join(120)
        return [process.exitcode for process in ranks], [(folder / f"{r}.log").read_text() for r in "01"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    recipe = write_recipe(folder, TROUBLE)
    statuses, logs = two_ranks(folder, "run", recipe, "--device=cpu", "--run-dir", folder / "run")
    assert statuses == [0, 0] and "run directory" in logs[0] and logs[1] == "", logs
    return folder / "run"


def test_a_signal_to_one_rank_stops_all_and_one_says_how_to_go_on(whole, tmp_path):
    command = ["run", whole.with_name("tiny.py"), "--device=cpu", "--run-dir", tmp_path / "run"]
    statuses, logs = two_ranks(tmp_path, *command, SIGNAL="SIGUSR1")
    assert (statuses, saved_step(tmp_path / "run"), logs[1]) == ([138, 138], 7, ""), logs
    again = shlex.split(logs[0].splitlines()[-1])
    assert "--nproc-per-node=2" in again
    statuses, logs = two_ranks(tmp_path, *again[again.index("hookloop") + 1 :])
    assert statuses == [0, 0] and logs[1] == "", logs
    assert_same_weights(weights(tmp_path / "run"), weights(whole))


def test_a_failing_rank_shows_its_error(whole, tmp_path):
    command = ["run", whole.with_name("tiny.py"), "--device=cpu", "--run-dir", tmp_path / "run"]
    statuses, logs = two_ranks(tmp_path, *command, RAISE="1")
    assert statuses == [1, 1] and "[rank 1] ValueError: only on this rank" in logs[1], logs
    assert "Traceback" not in logs[0]


def test_eval_is_that_of_one_process_and_is_printed_once(whole, tmp_path):
    statuses, logs = two_ranks(tmp_path, "eval", whole)
    assert statuses == [0, 0] and logs[1] == "", logs
    assert json.loads(logs[0].splitlines()[-1]) == pytest.approx(json.loads(engine("eval", whole).stdout))


@pytest.mark.parametrize(
    ("dev", "count"), [("batches", 7), ("unsharded", 7), ("sampler", 7), ("equal tags", 6)]
)
def test_forward_writes_each_sequence_once(whole, tmp_path, dev, count):
    command = ["forward", whole, f"--set=dev={dev}", "--out"]
    statuses, logs = two_ranks(tmp_path, *command, tmp_path / "two.jsonl")
    assert statuses == [0, 0], logs
    engine(*command, tmp_path / "one.jsonl")
    two, one = (sorted((tmp_path / name).read_text().splitlines()) for name in ("two.jsonl", "one.jsonl"))
    assert two == one and len(two) == count


SCORED = """
class Enough:
    name = "enough"

    @hookimpl
    def report(self, run, event):
        if event.kind == "epoch" and run.rank == 1:
            run.finish("rank 1 has seen enough")

    @hookimpl
    def post_save(self, run, path):
        print("saved", path.name, flush=True)


def recipe():
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rows = [{"x": item["x"][:2], "x_len": 2, "seq_tag": item["seq_tag"]} for item in items(7)]
    sets = {
        "dev": Batches(items(7), max_seqs=2),
        "lone": Batches(items(1)),
        "padded": DataLoader(rows, 2, sampler=torch.utils.data.DistributedSampler(rows, world_size, rank)),
    }

    def score(rows):
        return {"rows": len(rows), "tags": len({row["seq_tag"] for row in rows})}

    return base(eval_data=sets, score=score, monitor="dev/rows", plugins=[Enough()])
"""


def test_scores_count_each_sequence_once_and_any_rank_may_finish_the_run(tmp_path):
    command = ["run", write_recipe(tmp_path, SCORED), "--device=cpu", "--run-dir", tmp_path / "run"]
    statuses, logs = two_ranks(tmp_path, *command, "--set=checkpoints.background=true")
    assert statuses == [0, 0] and [log.count("saved step-") for log in logs] == [1, 0], logs
    state = torch.load(checkpoints(tmp_path / "run")[-1])
    (record,) = state["position"]["history"]
    for name, count in ("dev", 7), ("lone", 1), ("padded", 7):
        assert record[f"{name}/rows"] == record[f"{name}/tags"] == count
    assert [row["seq_idx"] for row in json_lines(tmp_path / "run/rows/dev.jsonl")] == list(range(7))
    assert state["finished"] == "rank 1 has seen enough"


def torchrun(folder, recipe, *options, **env):
    """Its exit status and the log, once it and its workers have ended."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *options]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += ["-m", "hookloop", "run", recipe, "--device=cpu"]
    with subprocess.Popen(
        command, cwd=folder, env=os.environ | env, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            log = job.communicate(timeout=240)[1]
        finally:
            job.terminate()
    return job.returncode, log


def test_a_restart_by_torchrun_finds_the_directory_that_the_run_made(whole, tmp_path):
    status, log = torchrun(tmp_path, whole.with_name("tiny.py"), "--max-restarts=1", SIGNAL="SIGKILL")
    (run_dir,) = tmp_path.glob("runs/*")
    assert status == 0 and len(re.findall("resuming .* after step 5", log)) == 1, log
    assert_same_weights(weights(run_dir), weights(whole))


def test_the_ranks_save_and_stop_when_a_signal_kills_torchrun(whole, tmp_path):
    _, log = torchrun(tmp_path, whole.with_name("tiny.py"), LAUNCHER="1")
    (run_dir,) = tmp_path.glob("runs/*")
    assert saved_step(run_dir) == 7 and "stopped by" in log, log
