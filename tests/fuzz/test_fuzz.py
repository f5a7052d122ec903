"""Seeded mixes of features, against the whole run and against a hand-written loop.

HOOKLOOP_FUZZ_SEEDS=500 tries more of them than the tests do by default.
"""

import itertools
import json
import os
import random
from contextlib import suppress

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR

from hookloop import hookimpl, map_tensors
from tests.fuzz import features

SEEDS = range(int(os.environ.get("HOOKLOOP_FUZZ_SEEDS", 20)))


class Crash(BaseException):
    pass


class Meddler:
    """Stops the run, or crashes it, at the n-th call of one of its hooks."""

    name = "meddler"

    def __init__(self):
        self.calls, self.at, self.crashes = 0, None, False

    @hookimpl
    def pre_step(self, run):
        self.calls += 1
        if self.calls == self.at:
            if self.crashes:
                raise Crash
            run.request_stop()

    @hookimpl
    def report(self, run, event):
        if event.kind != "end":
            self.pre_step(run)


def outcome(engine):
    history, state = engine.train(), engine.state_dict()
    kept = {
        key: state[key] for key in ("model", "optimizers", "schedulers", "plugins", "counters", "finished")
    }
    lines = [json.loads(line) for line in (engine.run.run_dir / "metrics.jsonl").read_text().splitlines()]
    timeless = [{key: value for key, value in line.items() if key != "remaining"} for line in lines]
    return history, repr(map_tensors(torch.Tensor.tolist, kept)), timeless


@pytest.mark.parametrize("seed", SEEDS)
def test_stops_pauses_and_crashes_change_no_bit_and_the_best_checkpoint_scores_what_it_did(seed, tmp_path):
    mix, chooser = features.draw(seed), random.Random(-seed)
    expected = outcome(features.engine(mix, tmp_path / "whole", whole := Meddler()))
    engine = None
    for how in chooser.choices(["stop", "pause", "crash", "steps"], k=chooser.randint(1, 3)):
        engine = engine or features.engine(mix, tmp_path / "parts", meddler := Meddler())
        if how == "steps":
            for _ in itertools.islice(engine.steps(), chooser.randint(1, 4)):
                engine.run.model.eval()(torch.randint(features.VOCABULARY, (1, 3)))
        else:
            meddler.at, meddler.crashes = meddler.calls + chooser.randint(1, whole.calls // 2), how == "crash"
            with suppress(Crash):
                engine.train()
        meddler.at, engine = None, engine if how == "pause" else None
    assert outcome(engine or features.engine(mix, tmp_path / "parts")) == expected, mix

    monitor, fresh = features.monitor(mix), features.engine(mix, None)
    best = min(line[monitor] for line in expected[2] if line["kind"] == "eval" and monitor in line)
    fresh.load(tmp_path / "parts", "best")
    found = fresh.evaluate(fresh.run.eval_sets["dev"])[monitor.removeprefix("dev/")]
    assert found == pytest.approx(best, abs=0 if not mix.pieces else 2e-2 if mix.precision else 1e-5), mix


def by_hand(mix):
    model, data = features.Tagger(mix), features.train_data(mix)
    made = features.optimizers(model)
    turns = [(features.tagging, made)]
    if mix.turns:
        turns = [(features.criticism, [made["d"]]), (features.tagging, [made["g"]])]
    schedulers = {each: CosineAnnealingLR(each, 30) for _, own in turns for each in own if mix.schedule}
    for epoch in range(1, mix.epochs + 1):
        data.set_epoch(epoch)
        batches, size = list(data), features.window_size(mix, epoch)
        for first, (loss_of, optimizers) in itertools.product(range(0, len(batches), size), turns):
            model.zero_grad()
            means = [mean for batch in batches[first : first + size] if (mean := loss_of(model, batch))]
            if (
                not means
                or not (loss := sum(m.total for m in means) / sum(m.count for m in means)).isfinite()
            ):
                continue
            loss.backward()
            if mix.clip:
                groups = [group for optimizer in optimizers for group in optimizer.param_groups]
                torch.nn.utils.clip_grad_norm_([each for group in groups for each in group["params"]], 0.3)
            for optimizer in optimizers:
                optimizer.step()
                if mix.schedule:
                    schedulers[optimizer].step()
    return model


@pytest.mark.parametrize("seed", SEEDS)
def test_the_weights_are_those_of_a_hand_written_loop(seed):
    mix = features.draw(seed, plain=True)
    (engine := features.engine(mix, None)).train()
    torch.testing.assert_close(engine.run.model.state_dict(), by_hand(mix).state_dict(), rtol=0, atol=1e-8)
