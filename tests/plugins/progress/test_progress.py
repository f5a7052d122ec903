"""`complete`, `epoch_continuous`, the log lines and the bar."""

import io
import logging
import re
import sys

import numpy as np
import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

from hookloop import Checkpoints, Engine, Mean, Recipe, hookimpl
from hookloop_progress import Progress
from hookloop_progress._completion import Completion
from kit import Events, Interrupt, Slope


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def engine(data, *plugins, run_dir=None, **fields):
    """Each step takes 3 seconds."""
    clock = next((plugin.clock for plugin in plugins if isinstance(plugin, Progress)), Clock())

    def step(model, batch):
        clock.now += 3
        return model(1.0)

    recipe = Recipe(model=Slope(), train_data=data, **{"step": step, "forward": lambda m, b: b} | fields)
    return Engine(recipe, plugins=["progress", *plugins], device="cpu", run_dir=run_dir)


def shares(data, *plugins, **fields):
    engine(data, events := Events(), *plugins, **fields).train()
    return [event.metrics.get("complete") for event in events.windows]


def numbered(*pairs):
    return [{"seq_idx": index, "num_seqs": total} for index, total in pairs]


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "hookloop")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "hookloop.progress"]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, max, lambda numbers: torch.tensor([numbers])])
def test_complete_follows_the_highest_sequence(form, caplog):
    assert shares(numbered((form([0]), 10), (form([3, 1, 2]), 10), (form([4, 9]), 10))) == [0.1, 0.4, 1]
    assert not caplog.records


def test_turns_and_a_window_that_grows_with_the_epoch(lines):
    def step(model, batch, run):
        for name in "a", "b":
            yield name, {"size": torch.tensor(run.recipe.accumulate), "loss": model[name](1.0)}

    model = torch.nn.ModuleDict({"a": Slope(), "b": Slope()})
    optimizers = {name: torch.optim.SGD(model[name].parameters()) for name in model}
    recipe = Recipe(
        model=model, step=step, optimizer=optimizers, train_data=[0] * 4, epochs=3, accumulate=lambda n: n
    )
    Engine(recipe, plugins=[Progress(interval=0), events := Events()], device="cpu").train()
    assert events.values("complete") == [0.25, 0.5, 0.75, 1, 0.5, 1, 0.75, 1]
    assert any(re.match(r"epoch 3/3: step 11, a/loss \S+, b/loss \S+, a/size 3", line) for line in lines())


def test_a_data_loader_may_collate_num_seqs():
    assert shares(DataLoader(numbered(*[(i, 5) for i in range(5)]), 2)) == [0.4, 0.8, 1]


@pytest.mark.parametrize("batch", [0, {"seq_idx": [0]}, *numbered(([0], -1), ([0], None), ([], 9))])
def test_without_num_seqs_it_counts_batches_or_says_nothing(batch, caplog):
    assert shares([batch] * 4, accumulate=3) == [0.75, 1]
    run = engine(iter([batch] * 4), events := Events())
    run.train()
    assert not any({"complete", "remaining"} & set(event.metrics) for event in events.windows)
    assert not caplog.records


class TooLong(list):
    def __len__(self):
        return 2


@pytest.mark.parametrize(
    ("data", "expected", "phrase"),
    [
        (numbered((1, 4), (5, 4), (7, 4)), [0.5, 1, 1], "seq_idx 5 does not fit a num_seqs of 4"),
        (numbered((1, 4), (2, 30), (29, 30)), [0.5, 0.5, 1], "changed from 4 to 30"),
        (numbered((2, 4), (0, 4), (3, 4)), [0.75, 0.75, 1], "fell from 2 to 0"),
        (numbered((0, 4), (1, 4)), [0.25, 0.5], "ended at seq_idx 1"),
        (numbered((0, 0), (1, 0)), [0.5, 1], "num_seqs of 0"),
        (numbered((0, "many"), (1, float("nan"))), [0.5, 1], "whole numbers"),
        (TooLong([0] * 4), [0.5, 1, 1, 1], "more batches than its length of 2"),
    ],
)
def test_a_contradiction_gets_one_warning_and_stops_nothing(data, expected, phrase, caplog):
    assert shares(data, epochs=2) == expected * 2
    (warning,) = caplog.messages
    assert phrase in warning


def test_an_epoch_cut_short_is_no_contradiction(caplog):
    assert shares(numbered((0, 4), (1, 4), (3, 4)), max_updates=2) == [0.25, 0.5] and not caplog.records


def test_evaluation_leaves_epoch_continuous_alone():
    scheduled, evaluated = [], []

    class Watch:
        name = "watch"

        @hookimpl
        def report(self, run, event):
            if (event.kind, event.mode) == ("step", "eval"):
                evaluated.append(run.epoch_continuous)

    def schedule(epoch_continuous):
        scheduled.append(epoch_continuous)
        return 0.1

    engine([0] * 4, Watch(), epochs=2, eval_data=[0] * 3, eval_every=1, schedule=schedule).train()
    assert scheduled == [0, 0.25, 0.5, 0.75, 1, 1, 1.25, 1.5, 1.75, 2]
    assert evaluated == [updates / 4 for updates in range(1, 9) for _ in range(3)]


def test_complete_does_not_fall_across_a_resume(tmp_path):
    data = numbered((0, 4), (2, 4), (1, 4), (3, 4))
    assert shares(data, Interrupt(6), epochs=2, run_dir=tmp_path)[-1] == 0.75
    assert shares(data, epochs=2, run_dir=tmp_path) == [0.75, 1]


def test_it_can_be_dropped_on_a_resume(tmp_path):
    first = engine([0] * 4, Interrupt(2), run_dir=tmp_path)
    first.train()
    second = Engine(first.run.recipe, device="cpu", run_dir=tmp_path)
    assert len(second.train()) == 1 and second.run.updates == 4


def test_batches_of_all_ranks_count():
    position = Completion([3, 5, 0], 0.0, pytest.fail)
    assert [position.advance(done, None) for done in range(1, 6)] == [2 / 8, 4 / 8, 6 / 8, 7 / 8, 1]


class Slow:
    """Each batch takes a second to load."""

    def __init__(self, batches, clock):
        self.batches, self.clock = batches, clock

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for batch in self.batches:
            self.clock.now += 1
            yield batch


def test_the_log(lines):
    clock = Clock()
    data = [
        {"x": torch.ones(2, 7), "seq_idx": torch.tensor([i, i + 1]), "num_seqs": 20} for i in range(0, 20, 2)
    ]
    sets = {"dev": Slow(data[:2], clock), "100%s": Slow([0], clock)}
    engine(Slow(data, clock), Progress(clock=clock, interval=20), eval_data=sets).train()
    found = [re.sub(r"(loss|memory) -?[\d.]+", r"\1 _", line) for line in lines()]
    assert found == [
        "epoch 1/1: starting, num_seqs 20, 10 batches",
        "epoch 1/1: step 1, loss _, lr 0.001, batch 2x7, memory _ GiB, 3 s/step, elapsed 0:00:03, "
        "10.0% complete",
        "epoch 1/1: step 6, loss _, lr 0.001, batch 2x7, memory _ GiB, 4 s/step, count 0.5/s, "
        "elapsed 0:00:23, remaining 0:00:16, run remaining 0:00:20, 60.0% complete",
        "eval dev: starting, num_seqs 20, 2 batches",
        "eval dev: step 1, loss _, batch 2x7, memory _ GiB, 4 s/step, elapsed 0:00:43, 10.0% complete",
        "eval dev: finished 2 steps in 8 s, 75% computing, 25% waiting for data, count 0.5/s",
        "eval 100%s: starting, 1 batch",
        "eval 100%s: finished 1 step in 4 s, 75% computing, 25% waiting for data",
        "evaluated at step 10: dev/loss _, 100%s/loss _",
        "epoch 1/1: finished 10 steps in 39 s, 77% computing, 23% waiting for data, train/loss _, "
        "count 0.5/s",
    ]


def test_the_rate_is_that_of_the_loss_s_count_and_skips_are_counted(lines):
    clock = Clock()

    def step(model, batch):
        clock.now += 2
        return Mean(model(batch), torch.tensor(3000))

    engine([1, 1, float("nan"), 1], Progress(clock=clock), step=step).train()
    assert "1 update skipped" in lines()[-1] and lines()[-1].endswith("count 1,500/s")


@pytest.mark.parametrize("resumed", [False, True])
def test_data_without_a_length_gets_its_eta_from_the_epoch_before(resumed, tmp_path):
    class Stream:
        def __iter__(self):
            return iter(range(5))

    if resumed:
        engine(Stream(), run_dir=tmp_path).train()
    engine(Stream(), Progress(clock=Clock()), events := Events(), epochs=2, run_dir=tmp_path).train()
    assert [event.metrics.get("remaining") for event in events.windows[-3:]] == pytest.approx([6, 3, 0])
    assert not any("complete" in event.metrics for event in events.windows)


def test_the_log_of_a_stream_a_stop_and_a_forward_pass(lines):
    run = engine(iter([0] * 5), Interrupt(2))
    run.train()
    run.evaluate([0])
    list(run.forward([torch.ones(1)] * 2))
    text = "\n".join(lines())
    assert re.search(r"^epoch 1/1: step 1, .* elapsed [\d:]+, length unknown$", text, re.MULTILINE)
    for phrase in ("stopped after 2 steps", "eval: finished 1 step", "forward: finished 2 steps"):
        assert phrase in text


def test_control_characters_in_names_are_escaped(lines):
    name = "é\n\x1b[2J"
    engine([0], eval_data={name: [0]}, step=lambda model, batch: {"loss": model(1.0), name: 1}).train()
    assert all(line.isprintable() for line in lines())
    assert [r"é\n\x1b[2J" in line for line in lines()] == [False] + [True] * 5


def test_saving_is_no_wait_for_data(tmp_path, lines):
    clock = Clock()

    class SlowToSave:
        name = "slow"

        def state_dict(self):
            clock.now += 100

        def load_state_dict(self, state):
            pass

    recipe = engine([0] * 6, Progress(clock=clock)).run.recipe
    plugins = [Progress(clock=clock), SlowToSave(), events := Events()]
    Engine(recipe, plugins=plugins, device="cpu", run_dir=tmp_path, checkpoints=Checkpoints(every=1)).train()
    assert "in 18 s, 100% computing" in lines()[-1] and events.windows[3].metrics["remaining"] == approx(6)


@pytest.mark.parametrize(("level", "reads"), [(logging.WARNING, 0), (logging.INFO, 1)])
def test_it_reads_the_device_only_for_a_line(level, reads, caplog, capsys, monkeypatch):
    caplog.set_level(level, "hookloop")
    calls, item = [], torch.Tensor.item

    def step(model, batch):
        return Mean(model(batch), 1)  # a bare scalar on the CPU is read at once

    class Count:
        name = "z"

        @hookimpl
        def pre_step(self):
            self.before_last_window = len(calls)

    monkeypatch.setattr(torch.Tensor, "item", lambda self: calls.append(self) or item(self))
    engine(
        [0] * 20, Progress(clock=Clock(), interval=1000), count := Count(), on_nonfinite="ignore", step=step
    ).train()
    assert count.before_last_window == reads and capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "options", [{"interval": -1}, {"interval": float("nan")}, {"interval": "1"}, {"live": "no"}, {"clock": 3}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Progress(**options)


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def frames(self):
        """For each row of the screen, all that it has held. The last is what stays."""
        text = re.sub(r"\x1b\[[\d;]*m", "", self.getvalue())
        return [row.split("\r\x1b[2K") for row in text.split("\n")]


@pytest.mark.parametrize("columns", [12, 40, 200])
def test_the_bar_fits_and_leaves_other_output_whole(columns, monkeypatch, caplog):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    for name, value in {"COLUMNS": str(columns), "TERM": "xterm", "TTY_INTERACTIVE": "1"}.items():
        monkeypatch.setenv(name, value)
    handler, logger = logging.StreamHandler(terminal), logging.getLogger("test_progress")
    monkeypatch.setattr(logger, "handlers", [handler])
    clock = Clock()

    def step(model, batch):
        clock.now += 1
        if batch == 3:
            print("[/half", end="", flush=True)
        elif batch == 4:
            print("a line]")
            logger.warning("from a logger")
        elif batch == 6:
            raise KeyError
        return {"loss": model(1.0), "[/red]\n": 1}

    with pytest.raises(KeyError):
        engine(range(10), Progress(live=True, clock=clock), step=step).train()
    rows = terminal.frames()
    assert [row[-1] for row in rows] == ["[/halfa line]", "from a logger", ""]
    bars = [frame for row in rows for frame in row[:-1] if frame]
    assert len(bars) > 4 and max(map(len, bars)) < columns
    assert columns < 40 or ("60.0%" in bars[-1] and ("remaining 0:00:04" in bars[-1]) == (columns == 200))
    assert sys.stdout is sys.stderr is handler.stream is terminal


def test_the_bar_shows_the_monitors_latest_value(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    for name, value in {"COLUMNS": "200", "TERM": "xterm", "TTY_INTERACTIVE": "1"}.items():
        monkeypatch.setenv(name, value)
    clock = Clock()

    def step(model, batch):
        clock.now += 1
        return {"loss": model(1.0), "time": clock.now}

    fields = {"eval_data": [0], "eval_every": 2, "monitor": "dev/time"}
    engine([0] * 6, Progress(live=True, clock=clock), step=step, **fields).train()
    bars = [frame for frame in terminal.frames()[0] if frame.startswith("epoch") and " step " in frame]
    assert [re.findall(r"dev/time (\d+)", bar) for bar in bars] == [[], [], ["3"], ["3"], ["6"], ["6"]]


def test_with_turns_the_bar_begins_with_every_loss(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    for name, value in {"COLUMNS": "200", "TERM": "xterm", "TTY_INTERACTIVE": "1"}.items():
        monkeypatch.setenv(name, value)

    def step(model, batch):
        yield "d", {"loss": model["d"] + 1, "accuracy": 0.5}
        yield "g", model["g"] + 2

    model = torch.nn.ParameterDict({name: torch.zeros(()) for name in "dg"})
    optimizers = {name: torch.optim.SGD([weight]) for name, weight in model.items()}
    recipe = Recipe(model=model, step=step, optimizer=optimizers, train_data=[0])
    Engine(recipe, plugins=[Progress(live=True)], device="cpu").train()
    assert re.search("d/loss 1  g/loss 2  .*step 1  d/accuracy 0.5", terminal.getvalue())


def test_live_falls_back_to_lines_where_there_is_no_terminal(lines, capsys):
    engine([0] * 2, Progress(live=True, clock=Clock(), interval=0)).train()
    assert sum("% complete" in line for line in lines()) == 2 and capsys.readouterr() == ("", "")
