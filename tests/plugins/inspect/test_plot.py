"""`engine plot`."""

import dataclasses
import json
import math
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import gan
from hookloop import Engine
from hookloop.cli import main
from hookloop_inspect import _curves
from hookloop_inspect._figure import draw
from kit import Events, descent


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(name, losses, tail=b""):
    Path(name).mkdir(parents=True)
    lines = [json.dumps({"kind": "step", "step": i, "loss": loss}) + "\n" for i, loss in enumerate(losses, 1)]
    Path(name, "metrics.jsonl").write_bytes("".join(lines).encode() + tail)
    return Path(name)


def plot(*words):
    return CliRunner().invoke(main, ["plot", *map(str, words)])


def test_a_picture_that_fails_half_way_leaves_the_old_one(monkeypatch):
    def half(figure, path, **options):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    Path("curves.png").write_bytes(b"old")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", half)
    assert "No space" in plot(written("a", [1, 2])).output
    assert Path("curves.png").read_bytes() == b"old"
    assert sorted(map(str, Path().iterdir())) == ["a", "curves.png"]


def test_real_runs_side_by_side():
    plugins = ["gradclip", events := Events()]
    descent([1, math.nan, 3], plugins, run_dir="a", eval_data=[torch.ones(1)], epochs=2).train()
    descent([1, 2], run_dir="b").train()
    figure = draw({name: _curves.read(Path(name)) for name in "ab"}, ())
    panels = {axes.get_title(): axes.lines for axes in figure.axes}
    assert list(panels) == ["training loss", "dev/loss", "learning rate", "gradient norm"]
    skipped, first, second = panels["training loss"]
    assert list(skipped.get_xdata()) == [2, 5] and list(first.get_xdata()) == [1, 3, 4, 6]
    assert list(first.get_ydata()) == [each.metrics["loss"] for each in events.windows if not each.skipped]
    assert first.get_color() == panels["gradient norm"][0].get_color() != second.get_color()
    assert plot("a", "b").output == "curves.png\n" and Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_each_turn_has_its_panels_and_loses_only_its_own_skipped_points():
    batches = [window[0] for window in gan.windows(0, 3, 1)]
    for batch, factor in zip(batches, [1.0, math.nan, 1.0], strict=True):
        batch["turns"] = [("d", 1.0), ("g", factor)]
    recipe = dataclasses.replace(gan.recipe(gan.build(), batches, 1), eval_data=batches[:1])
    Engine(recipe, plugins=["gradclip"], device="cpu", run_dir="a").train()
    figure = draw({"a": _curves.read(Path("a"))}, ())
    steps = {axes.get_title(): [list(line.get_xdata()) for line in axes.lines] for axes in figure.axes}
    assert " ".join(steps) == "d/loss g/loss dev/d/loss dev/g/loss d/lr g/lr d/grad_norm g/grad_norm"
    assert steps["d/loss"] == steps["d/grad_norm"] == [[1, 2, 3]]
    assert steps["g/loss"] == [[2], [1, 3]]


def test_a_long_run_is_thinned_and_keeps_its_spike():
    losses = [1.0] * 20_000
    losses[12_345] = 9.0
    (axes,) = draw({"long": _curves.read(written("long", losses))}, ()).axes
    assert len(axes.lines[0].get_xdata()) <= 400 and axes.get_ylim()[1] >= 9


def test_broken_lines_are_left_out():
    run = written("run", [3, None, 1], b'[1]\n\xff\x00\n{"kind": "step"}\n\n{"kind": "step", "step": 4, "lo')
    assert list(_curves.read(run).training["loss"].values) == [3, 1]
    result = plot(run, written("new", []))
    assert result.exit_code == 0 and "3 unreadable lines" in result.output and "new: no step" in result.output


def test_names_stay_text_and_tell_runs_apart():
    runs = [written(name, [1, 2]) for name in (r"_first/$\bad{$", r"second/$\bad{$", "second/é 学 <b>")]
    assert plot(*runs, runs[0], "--out", "new/curves.svg").exit_code == 0
    picture = Path("new/curves.svg").read_text()
    assert picture.count(r"_first/$\bad{$") == picture.count(r"second/$\bad{$") == 1


@pytest.mark.parametrize(
    ("words", "status", "phrase"),
    [
        (["runs"], 1, "did you mean runs/"),
        (["nowhere"], 2, "nowhere"),
        (["runs/empty"], 1, "nothing to draw"),
        (["runs/one", "--metric", "los"], 1, "did you mean 'loss'"),
        (["runs/one", "--out", "runs/one/metrics.jsonl"], 2, ".png"),
        (["runs/one", "--out", "runs/one/metrics.jsonl/a.png"], 1, "cannot write"),
    ],
)
def test_bad_input_gets_one_message(words, status, phrase):
    written("runs/empty", [])
    written("runs/one", [1])
    result = plot(*words)
    assert result.exit_code == status and phrase in result.output and "Traceback" not in result.output


def test_a_missing_matplotlib_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "-m pip install matplotlib" in plot(written("run", [1])).output
