"""Real sharded ranks on loopback, against one process."""

import logging
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from hookloop import Engine, EngineError, Recipe, hookimpl, load_weights
from hookloop_shard import Shard
from hookloop_shard._blocks import choose
from kit import assert_same_weights
from tests.core.cli.test_cli_ranks import free_port
from tests.plugins.shard import shard_job as cases

COMPARED = [case.__name__ for case in cases.AS_ONE_PROCESS]
ON_THREE = ["plain", "one_batch", "without_loss", "large_noise", "taken_over"]

needs_ranks = pytest.mark.skipif(torch.__version__ < "2.9", reason="this FSDP takes no custom collectives")


def launch(folder, ranks, names):
    """What each rank found in each case. The ranks get torchrun's variables, and have to leave cleanly."""
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    env |= {"OMP_NUM_THREADS": "1", "HOOKLOOP_TIMEOUT_MINUTES": "2"}
    command = [sys.executable, cases.__file__, folder, *names]
    with (folder / "log").open("w") as log:
        job = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
    try:
        assert job.wait(450) == 0, (folder / "log").read_text()
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()
        raise
    found = [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]
    return SimpleNamespace(folder=folder, **{name: [each[name] for each in found] for name in names})


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    cases.saving(folder / "taken_over" / "alone").train()
    return launch(folder, 2, [*COMPARED, "held", "messages", "freed", "narrow", "resumed", "refusals"])


def assert_close(found, expected, name=""):
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-8, msg=lambda text: f"{name}: {text}")


def assert_as_one_process(job, names, folder):
    for name in names:
        if name == "taken_over":
            expected = [cases.trained(cases.saving(None, epochs=4))] * len(job.taken_over[0])
        else:
            expected = getattr(cases, name)(folder / name)
        for found in getattr(job, name):
            assert_close(found, expected, name)


@pytest.mark.slow
@pytest.mark.timeout(600)
@needs_ranks
def test_sharded_ranks(two, tmp_path):
    """One test, so that parallel workers do not each start the job."""
    assert_as_one_process(two, COMPARED, tmp_path)
    assert two.freed == [True, True]
    assert two.messages == [[8, 8, 10]] * 2
    for check in (_holds_half, _bf16_learns, _resumes_exactly, _refuses, _prunes_shards):
        check(two)
    _survives_damage(shutil.copytree(two.folder / "saved", tmp_path / "damaged"))
    shutil.copytree(two.folder / "saved", tmp_path / "three" / "taken_over" / "two")
    cases.saving(tmp_path / "three" / "taken_over" / "alone").train()
    assert_as_one_process(launch(tmp_path / "three", 3, ON_THREE), ON_THREE, tmp_path / "again")


@pytest.mark.slow
@needs_ranks
def test_groups_of_shards_train_as_one_process_and_resume_on_another_layout(tmp_path):
    four = launch(tmp_path, 4, ["in_groups", "replicas_agree"])
    assert_as_one_process(four, ["in_groups"], tmp_path / "alone")
    last = torch.load(max((tmp_path / "in_groups").glob("checkpoints/*.pt")), weights_only=True)
    assert len(last["shards"]["files"]) == 2
    rows, refusals = zip(*four.replicas_agree, strict=True)
    assert rows[0].equal(rows[2]) and rows[1].equal(rows[3])
    assert len(rows[0]) + len(rows[1]) == sum(each.numel() for each in cases.Net().parameters() if each.ndim)
    assert all("4 ranks cannot be divided into groups of 3" in each for each in refusals)


def _holds_half(two):
    for (first, whole), (second, _) in zip(*two.held, strict=True):
        assert first + second == whole and second <= first and (first < 0.6 * whole or whole == 1)


def _bf16_learns(two):
    """Most of these updates are too small for bfloat16, so that they show only if they are compensated."""
    start = cases.Net().state_dict()
    for found, expected in zip(two.narrow[0], cases.narrow(None), strict=True):
        assert {each.dtype for key, each in found["model"].items() if key != "shift"} == {torch.bfloat16}
        moved, meant = (
            torch.cat([(side["model"][key] - start[key].bfloat16()).float().flatten() for key in start])
            for side in (found, expected)
        )
        assert (moved - meant).norm() < 0.05 * meant.norm()


def _resumes_exactly(two):
    for whole, parts, count, from_memory in two.resumed:
        assert count >= 3 and parts["history"] == whole["history"] == from_memory["history"]
        assert_same_weights(parts["model"], whole["model"])
        assert_same_weights(from_memory["model"], whole["model"])


def _refuses(two):
    expected = {
        "paths": "different paths through the blocks: rank 0 needs blocks.1, while rank 1 needs blocks.0",
        "late paths": "rank 0 needs blocks.1, while rank 1 needs blocks.2",
        "late paths in forward": "EngineError: shard: the ranks took different paths",
        "late paths before a collective": "rank 0 needs blocks.1, while rank 1 needs blocks.2",
        "old torch, forward": "None",
        "old torch, backward": "a backward pass failed on rank 1 (OutOfMemoryError: out of memory)",
        "penalty": "gradient penalty",
        "outside": "whole only inside a call of that block",
        "regulariser": "computed from shards",
        "thawed": "train the same blocks",
        "replaced": "'bias' of a Linear in the parameters outside the blocks has been replaced",
        "put aside": "before it was divided",
        "hooked": "head.bias has a gradient hook",
        "written": "writes to the 'bias' of a Linear",
        "written later": "writes to the 'bias' of a Linear",
        "not returned": "return every result that the loss needs",
        "lonely": "run.gather",
        "adafactor": "cannot use Adafactor",
        "muon": "cannot use Muon",
        "lbfgs": "cannot use LBFGS",
        "dtypes": "one dtype at a time",
        "sparse": "sparse=True",
        "shapes": "models differ",
        "twice": "sharded already",
        "no method": "init_weights",
        "half made": "gave no value to the meta tensor temperature",
        "own disks": "rank 1 does not see the run directory",
        "full disk": "rank-1.shard: File too large",
        "full disk in the background": "rank-1.shard: File too large",
    }
    for found in two.refusals:
        assert {name: found[name] for name in found if expected[name] not in str(found[name])} == {}
    for run_dir in two.folder.glob("refusals/full-*"):  # the save that failed on one rank does not count
        assert [path.name for path in run_dir.glob("checkpoints/*.pt")] == ["step-0000000013.pt"]


def _prunes_shards(two):
    steps = sorted((two.folder / "saved").glob("checkpoints/*.pt"))
    named = {name for path in steps for name in torch.load(path, weights_only=True)["shards"]["files"]}
    assert len(named) == 2 * len(steps) <= 8
    assert {path.name for path in (two.folder / "saved").glob("checkpoints/*.shard")} == named
    last = torch.load(steps[-1], weights_only=True)
    assert "blocks.0.down.weight" in last["frozen"].keys() - last["model"].keys()
    for run_dir in (two.folder / "as_replicas", two.folder / "taken_over" / "alone"):
        stems = {path.stem for path in run_dir.glob("checkpoints/*.pt")}
        assert {path.name.partition(".")[0] for path in run_dir.glob("checkpoints/*.shard")} <= stems


def _survives_damage(run_dir):
    """One process goes on from the checkpoint before one with a missing shard and one with a flipped bit."""
    *_, flipped, lacking = sorted(run_dir.glob("checkpoints/*.pt"))
    load_weights(cases.Net().double(), lacking)
    next(run_dir.glob(f"checkpoints/{lacking.stem}.*rank-1.shard")).unlink()
    shard = next(run_dir.glob(f"checkpoints/{flipped.stem}.*rank-0.shard"))
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    for path, words in ((lacking, "rank-1.shard is missing"), (flipped, "checksum")):
        with pytest.raises(EngineError, match=words):
            load_weights(cases.Net().double(), path)
    engine = cases.saving(run_dir, epochs=4)
    with engine.open():
        assert 0 < engine.run.global_train_step < int(flipped.stem.removeprefix("step-"))
    weights = cases.trained(engine)["model"]
    assert weights.keys() == cases.Net().state_dict().keys() and engine.run.epoch == 4


def test_in_one_process_it_changes_nothing():
    assert_same_weights(*(cases.trained(cases.engine(shard=each))["model"] for each in (Shard(), False)))


def test_the_default_blocks_are_the_called_members_of_the_outermost_lists(caplog):
    repeated, tied = nn.Linear(2, 2), nn.Linear(2, 2)
    model = nn.ModuleDict(
        {
            "pairs": nn.ModuleList([nn.ModuleList([nn.Linear(2, 2), nn.ReLU()])]),
            "deep": nn.Sequential(nn.ModuleList([cases.Block(0)])),
            "repeated": nn.ModuleList([repeated, repeated]),
            "tied": nn.ModuleList([tied]),
            "head": nn.Linear(2, 2),
        }
    )
    model.head.weight = tied.weight
    with caplog.at_level(logging.WARNING):
        assert list(choose(model, None, quiet=False)) == ["pairs.0.0", "deep.0.0", "repeated.0"]
    assert "tied.0 shares a parameter" in caplog.text
    assert list(choose(model, ["Block", "pairs"], quiet=True)) == ["pairs.0.0", "deep.0.0"]


def test_bad_options_are_refused_in_one_process_too():
    with pytest.raises(EngineError, match=r"'Blok' in blocks.*did you mean 'Block'"):
        cases.engine(shard=Shard(blocks="Blok"))
    with pytest.raises(TypeError, match="list of names"):
        Shard(blocks=[3])
    for size in (1, 2.0, "2", True):
        with pytest.raises(ValueError, match="group_size must be a whole number of at least 2"):
            Shard(group_size=size)
    assert Shard(blocks=[cases.Block]).blocks == ("Block",)


def test_the_hook_has_one_owner():
    other = type("Other", (), {"name": "other", "strategy": hookimpl(lambda self: None)})
    with pytest.raises(EngineError, match="'other' and 'shard' each own the hook strategy"):
        Engine(Recipe(model=nn.Linear(1, 1), step=cases.step), plugins=[other(), "shard"])
