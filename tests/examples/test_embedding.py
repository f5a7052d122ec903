"""The embedding example, and engines in threads."""

import dataclasses
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from hookloop import Engine, Recipe, hookimpl
from hookloop_amp import Amp
from hookloop_bf16 import Bf16
from hookloop_gradclip import GradClip
from kit import Events, assert_same_weights, cross_entropy, descent, network, points

APP = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "embedding.py"))
SECONDS = 60


def test_the_example_runs_to_the_end(tmp_path, capsys):
    APP["main"](tmp_path)
    lines = capsys.readouterr().out.splitlines()
    assert [int(line.split()[2]) for line in lines if " step " in line] == list(range(25, 301, 25))
    assert lines[-1] == "6 of 6 epochs are done"


def test_a_cancelled_run_resumes_to_the_weights_of_a_whole_one(tmp_path):
    def recipe():
        return dataclasses.replace(APP["recipe"](), epochs=2)

    whole = recipe()
    history = Engine(whole).train()

    pressed = threading.Event()
    calls = []

    def waits_for_the_button(model, batch):
        calls.append(threading.current_thread())
        assert len(calls) < 70 or pressed.wait(SECONDS)
        return whole.step(model, batch)

    first = APP["Training"](dataclasses.replace(recipe(), step=waits_for_the_button), tmp_path)
    steps = []
    for update in first.updates():
        steps.append(update.step)
        torch.rand(1)  # the app's own draws
        if update.step == 69:
            first.cancel()
            pressed.set()
    assert len(first.wait()) == 1 and steps[-1] in (69, 70) and threading.main_thread() not in calls

    second = APP["Training"](resumed := recipe(), tmp_path)
    steps += [update.step for update in second.updates()]
    assert steps == list(range(1, 101)) and second.wait() == history
    assert_same_weights(resumed.model, whole.model)


def test_an_exception_in_the_thread_reaches_the_app(tmp_path):
    training = APP["Training"](
        dataclasses.replace(APP["recipe"](), step=lambda model, batch: 1 / 0), tmp_path
    )
    assert not list(training.updates())
    with pytest.raises(ZeroDivisionError):
        training.wait()


@dataclasses.dataclass
class Meet:
    """Makes two threads be inside their other plugins' `run_ctx` at the same time, for each batch."""

    name = "zz-meet"
    barrier: threading.Barrier

    @hookimpl
    def run_ctx(self):
        return self

    def __enter__(self):
        self.barrier.wait(SECONDS)

    def __exit__(self, *_):
        self.barrier.wait(SECONDS)


def test_two_engines_in_two_threads_give_what_each_gives_alone(tmp_path):
    def engines(folder, *extra):
        kinds = [
            [Amp(dtype="float16", init_scale=2.0**20, growth_interval=2), GradClip(noise=0.01)],
            [Bf16(set_default_dtype=False), GradClip(noise=0.1, norm=0.5)],
        ]
        for seed, plugins in enumerate(kinds):
            data = DataLoader(points(), 4, shuffle=True, generator=torch.Generator().manual_seed(seed))
            recipe = Recipe(
                model=network(dropout=0), step=cross_entropy, train_data=data, eval_data=data, epochs=2
            )
            plugins += ["progress", events := Events(), *extra]
            yield Engine(recipe, plugins=plugins, device="cpu", seed=seed, run_dir=folder / str(seed)), events

    alone = list(engines(tmp_path / "alone"))
    histories = [engine.train() for engine, _ in alone]
    together = list(engines(tmp_path / "together", Meet(threading.Barrier(2))))
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda pair: pair[0].train(), together)) == histories
    for (found, events), (expected, expected_events) in zip(together, alone, strict=True):
        assert_same_weights(found.run.model, expected.run.model)
        assert [event.skipped for event in events.all] == [event.skipped for event in expected_events.all]
    assert together[0][0].run.skipped > together[1][0].run.skipped == 0


def test_a_stop_and_a_plugin_belong_to_one_engine():
    events = Events()
    stopped, other = descent([1] * 3, ["gradclip", events]), descent([5] * 3)
    stopped.run.request_stop()
    other.train()
    assert other.run.model.weight.item() == -15 and not events.all


@pytest.mark.parametrize(("option", "seen"), [(True, torch.bfloat16), (False, torch.float32)])
def test_another_thread_sees_bf16s_default_dtype_unless_it_is_off(option, seen):
    found = []

    def step(model, batch):
        with ThreadPoolExecutor(1) as app:
            found.append(app.submit(lambda: torch.zeros(1).dtype).result())
        return model(batch)

    descent([1], [Bf16(set_default_dtype=option)], step=step).train()
    assert found == [seen]
