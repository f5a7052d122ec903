"""The benchmarks run, and notice a contender that computes something else. No time is judged here."""

import dataclasses
import gc
import importlib
import itertools
import re

import pytest
import torch

from benchmarks import bf16_update, precision, tiny
from benchmarks.__main__ import NAMES
from benchmarks._compare import Different, compare
from benchmarks._contenders import hand_written, ours

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
SMALL = {
    "tiny": {"steps": 3},
    "transformer": {"steps": 1, "width": 64},
    "gan": {"steps": 1},
    "cmudict": {"path": "words.dict"},
    "paragraphs": {"steps": 1, "offline": True},
    "precision": {"size": precision.Size(width=16, layers=1, sequences=1, length=4, steps=1)},
    "scaling": {"steps": 5},
    "checkpoint": {"width": 8},
    "sharding": {"steps": 1, "width": 8, "peaks": False},
    "compiled": {"names": ["demo"], "backend": "eager"},
    "bf16_update": {"steps": 1, "width": 16, "rows": 100, "tensors": 8},
    "planning": {"sizes": [1000, 10_000]},
    "remaining": {"sequences": 160, "width": 8, "longest": 40},
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_prints_its_times(name, device, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = map("".join, itertools.product("bdfgkl", repeat=3))
    (tmp_path / "words.dict").write_text("".join(f"{word} {' '.join(word.upper())}\n" for word in words))
    importlib.import_module(f"benchmarks.{name}").main(torch.empty(1, device=device).device, 1, **SMALL[name])
    output = capsys.readouterr().out
    assert re.search(r"\| [\d.]+ [mu]?s +\||\d\.\d\dx", output), output


@pytest.mark.parametrize(
    ("change", "words"), [({"norm": 0.5}, "other weights"), ({"noise": 0.02}, "other noise")]
)
def test_other_work_is_not_timed(change, words):
    def cheat(work, recipe):
        return ours(dataclasses.replace(work, **change) if work.noise or "norm" in change else work, recipe)

    work = dataclasses.replace(tiny.work(CPU, 5), noise=0.01)
    with pytest.raises(Different, match=words):
        compare("", work, {"hand-written": hand_written, "cheat": cheat}, 1)


def test_the_peak_leaves_out_what_earlier_work_has_left_to_be_freed():
    def leave_a_cycle():
        gc.collect()
        cycle = [torch.empty(1000)]
        cycle.append(cycle)

    assert [bf16_update.peak_bytes(leave_a_cycle, CPU) for _ in range(2)] == [4000, 4000]
