"""The command while it measures lengths, and `Batches` on a changing number of ranks."""

import re
import signal

import pytest

from command import engine, launched, saved_step, wait_until, write_recipe
from tests.core.cli.test_cli_ranks import two_ranks

pytestmark = pytest.mark.slow

SLOW = """
class Slow(Dataset):
    '''Notes each read. The rank that the environment names signals itself at its tenth.'''

    reads = 0

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        self.reads += 1
        with open(os.environ["READS"], "a") as file:
            print(index, file=file)
        if (self.reads, os.environ.get("RANK", "0")) == (10, os.environ.get("SIGNALLED")):
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.01)
        return {"x": torch.ones(1 + index % 5, 3)}


def recipe(workers: int = 0):
    return base(train_data=Batches(Slow(), max_seqs=4, workers=workers))
"""

NOTING = """
class Noting:
    name = "noting"

    @hookimpl
    def pre_step(self, run, step):
        if step.mode == "train":
            with open(run.run_dir / f"seen-{run.rank}", "a") as file:
                print(*(f"{run.epoch}/{tag}" for tag in step.batch["seq_tag"]), file=file)
            if step.index == int(os.environ["STOP"]) and run.epoch == 1:
                run.request_stop()


class Stream:
    def __iter__(self):
        return iter(items(45))


def recipe(stream: bool = False):
    data = Batches(Stream(), max_seqs=2) if stream else Batches(items(45), max_seqs=2, order="random")
    return base(train_data=data, plugins=[Noting()])
"""


def read(path):
    return [int(word) for word in path.read_text().split()] if path.exists() else []


def test_a_signal_and_the_time_limit_interrupt_the_measuring_and_each_job_gets_on(tmp_path):
    command = "run", write_recipe(tmp_path, SLOW), "--run-dir", tmp_path / "run"
    first, second = tmp_path / "first", tmp_path / "second"
    with launched(*command, "--set", "workers=2", log=tmp_path / "log", READS=str(first)) as process:
        wait_until(lambda: len(read(first)) > 150)
        process.terminate()
        process.join(60)
    assert process.exitcode == 128 + signal.SIGTERM and len(read(first)) < 1500
    with launched(*command, "--time-limit", "0.01", log=tmp_path / "log", READS=str(second)) as process:
        process.join(60)
    assert "stopped by the time limit at step 0" in (tmp_path / "log").read_text()
    assert max(read(first)) < max(read(second)) < 2000 and len(read(second)) < max(read(second)) - 50


@pytest.mark.parametrize("rank", "01")
def test_a_signal_to_one_rank_ends_the_measuring_on_all(tmp_path, rank):
    command = "run", write_recipe(tmp_path, SLOW), "--run-dir", tmp_path / "run"
    statuses, logs = two_ranks(tmp_path, *command, READS=str(tmp_path / "reads"), SIGNALLED=rank)
    assert statuses == [128 + signal.SIGTERM] * 2, logs
    assert max(read(tmp_path / "reads")) < 1500


@pytest.mark.parametrize("stream", [False, True])
def test_another_number_of_ranks_goes_on_from_the_next_unseen_batch(tmp_path, monkeypatch, stream):
    run_dir = tmp_path / "run"
    command = "run", write_recipe(tmp_path, NOTING), "--run-dir", run_dir, "--set", f"stream={stream}"
    monkeypatch.setenv("STOP", "4")
    engine(*command)
    assert saved_step(run_dir) == 5
    statuses, logs = two_ranks(tmp_path, *command, STOP="6")
    assert statuses == [0, 0] and saved_step(run_dir) == 13, logs
    monkeypatch.setenv("STOP", "-1")
    logs.append(engine(*command).output)
    seen = [tag for path in run_dir.glob("seen-*") for tag in path.read_text().split()]
    assert sorted(seen) == sorted(f"{epoch}/seq{n}" for epoch in (1, 2) for n in range(45))
    assert not re.search("starts again|come again|has changed", "".join(logs))
    assert "resuming after batch 13" in logs[-1]
