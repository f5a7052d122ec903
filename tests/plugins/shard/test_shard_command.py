"""The command with the plugin shard, on two ranks: kills, a pretrained kind of model, and the checks.

`KILLS=40 pytest -s tests/plugins/shard/test_shard_command.py -k sigkill` is the long version.
"""

import json
import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack

import pytest
import torch

from command import engine, json_lines, launched, saved_step, wait_until, write_recipe
from hookloop import Stage, hookimpl
from hookloop._persistence import choice
from hookloop.testing import check_plugin
from hookloop.testing._results import NAMES
from hookloop_amp import Amp
from hookloop_gradclip import GradClip
from tests.core.cli.test_cli_ranks import free_port, two_ranks
from tests.plugins.shard.test_shard import needs_ranks

pytestmark = [pytest.mark.slow, needs_ranks]

KILLS = int(os.environ.get("KILLS", "4"))
BATCHES = 7
KILLED = f"""
class Stall:
    name = "stall"

    @hookimpl
    def pre_step(self, run, step):
        if step.mode == "train" and run.global_train_step >= float(os.environ.get("STALL", "inf")):
            print("stalled", flush=True)
            time.sleep(600)


def recipe():
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 3))
    model.ballast = nn.Parameter(torch.rand(500_000), requires_grad=False)  # so that a save takes time
    data = Batches(items({BATCHES} * 2), max_seqs=2, order="random")
    return base(model=model, train_data=data, epochs={KILLS}, plugins=[Stall(), "ema", "gradclip", "shard"])
"""
GPT2 = """
from transformers import GPT2Config, GPT2LMHeadModel


def step(model, batch):
    return Mean(model(batch["ids"], labels=batch["ids"]).loss * len(batch["ids"]), len(batch["ids"]))


def forward(model, batch):
    return model.generate(batch["ids"], max_new_tokens=1 + int(batch["seq_idx"][0]) % 3, pad_token_id=0)


def recipe():
    still = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = GPT2Config(vocab_size=31, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **still)
    data = Batches([{"ids": torch.randint(1, 31, [5])} for _ in range(9)], max_seqs=2)
    sgd = lambda model: torch.optim.SGD(model.parameters(), 0.1)
    return base(model=GPT2LMHeadModel(config), optimizer=sgd, train_data=data, eval_data=data)
"""


def kill_once(command, run_dir, number, chance):
    """Start two ranks, and kill one of them and then the other. Says where they were."""
    (log := run_dir.with_name("0.log")).write_text("")
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env["STALL"] = str((number + 1) * BATCHES - 1)  # so that the run cannot end before the last kill
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(launched(*command, log=log.with_stem(rank), RANK=rank, **env))
            for rank in "01"
        ]

        def once(condition):
            wait_until(
                lambda: condition() or "stalled" in log.read_text() or not ranks[0].is_alive(), pause=5e-4
            )

        def saving():
            return any(run_dir.glob("checkpoints/.step*.tmp"))

        once(lambda: "run directory" in log.read_text() and saved_step(run_dir) >= number * BATCHES - 3)
        if number % 2 == 0:
            once(saving)
        time.sleep(chance.uniform(0, 0.05 if number % 2 else 0.004))
        assert ranks[0].is_alive(), log.read_text()
        for process in chance.sample(ranks, 2):
            if process.is_alive():
                os.kill(process.pid, signal.SIGKILL)
            process.join()
        assert "unusable" not in log.read_text()
        return "while writing" if saving() else "held" if "stalled" in log.read_text() else "in training"


@pytest.mark.timeout(240 + 20 * KILLS)
def test_sigkill_at_any_moment_changes_nothing(tmp_path):
    command = [
        "run",
        write_recipe(tmp_path, KILLED),
        "--device=cpu",
        "--set=checkpoints.every=1",
        "--run-dir",
    ]
    killed, whole, chance, hits = tmp_path / "killed", tmp_path / "whole", random.Random(0), Counter()
    for number in range(KILLS):
        flag = f"--set=checkpoints.background={number % 4 > 1}"
        hits[kill_once([*command, killed, flag], killed, number, chance)] += 1
    print(dict(hits))
    assert 0 < saved_step(killed) < KILLS * BATCHES
    outcomes = []
    for run_dir in (killed, whole):
        statuses, logs = two_ranks(tmp_path, *command, run_dir)
        assert statuses == [0, 0], logs
        state = choice.whole(run_dir, "last")
        losses = [line.get("loss", 0) for line in json_lines(run_dir / "metrics.jsonl")]
        outcomes.append(
            (dict(state["model"]), state["optimizers"][0]["state"], state["plugins"]["ema"], losses)
        )
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert len(list(killed.glob("checkpoints/*.shard"))) == 2 * len(list(killed.glob("checkpoints/*.pt")))


def test_a_hugging_face_model_trains_generates_and_is_exported(tmp_path):
    """`generate` hangs here if torch renames the private mark that the plugin removes."""
    transformers = pytest.importorskip("transformers")
    command = ["run", write_recipe(tmp_path, GPT2), "--device=cpu", "--plugin=shard", "--run-dir"]
    forward = ["forward", tmp_path / "shards", "--out"]
    for arguments in ([*command, tmp_path / "shards"], [*forward, tmp_path / "two.jsonl"]):
        statuses, logs = two_ranks(tmp_path, *arguments, HOOKLOOP_TIMEOUT_MINUTES="0.7")
        assert statuses == [0, 0] and "2 blocks" in logs[0], logs
    engine(*command, tmp_path / "alone", "--set=accumulate=2")
    models = []
    for name in ("shards", "alone"):
        engine("export", tmp_path / name, "--out", tmp_path / f"{name}-model")
        models.append(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / f"{name}-model").state_dict())
    torch.testing.assert_close(*models)
    scores = [json.loads(engine("eval", tmp_path / name).stdout) for name in ("shards", "alone")]
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)
    engine(*forward, tmp_path / "one.jsonl")
    two, one = (sorted((tmp_path / name).read_text().splitlines()) for name in ("two.jsonl", "one.jsonl"))
    assert two == one and len(one) == 9


class OwnNorm:
    name = "own norm"

    @hookimpl
    def grad_transforms(self):
        return [(Stage.CLIP_NORM, self.normalize)]

    def normalize(self, step, parameters):
        step.log("first norm", float(parameters[0].grad.norm()))


OTHERS = [name for name in NAMES if name != "shards"]


def test_the_check_finds_a_norm_of_one_shard_and_fails_only_beside_shard(caplog):
    check_plugin(OwnNorm, ranks=True, skip=OTHERS)
    assert "sharding changed the logged 'first norm'" in caplog.text and "step.grad_norm()" in caplog.text
    with pytest.raises(AssertionError, match="first norm"):
        check_plugin(OwnNorm, ranks=True, beside=["shard"], skip=OTHERS)


def test_the_plugins_that_change_updates_pass_the_check_together():
    others = ["shard", "ema", GradClip(noise=0.01, value=0.1, norm=0.5), Amp(dtype="float32", scaler=True)]
    check_plugin("bf16", ranks=True, beside=others, skip=[name for name in OTHERS if name != "ranks"])
