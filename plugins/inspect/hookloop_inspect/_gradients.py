"""The two questions that compare gradients. They share a process, and one build of the recipe."""

from collections.abc import Callable
from typing import Any

import torch

from hookloop.cli import Job

from . import _precision, _split
from ._bench import Bench
from ._finding import Finding, Verdict
from ._trial import build

_BATCHES = 4
_WORST_FIRST = [Verdict.FAULT, Verdict.UNCHECKED, Verdict.EXPECTED, Verdict.OK]

Question = Callable[[Bench, list[Any]], Finding]


def check(job: Job) -> tuple[Finding, Finding]:
    bench = Bench(build(job), job.device, job.seed, job.without)
    torch.set_float32_matmul_precision("highest")  # a GPU would round float32 products to ten bits
    torch.backends.cudnn.allow_tf32 = False
    batches = bench.first_batches(_BATCHES)
    return _ask(_split.check, bench, batches), _ask(_precision.check, bench, batches)


def _ask(question: Question, bench: Bench, batches: list[Any]) -> Finding:
    """Ask the question of each turn by itself, or a large gradient would hide a fault in a small one."""
    if not bench.turns:
        return _attempt(question, bench, batches)
    findings = {}
    for turn in bench.turns:
        bench.turn = turn
        findings[turn] = _attempt(question, bench, batches)
    worst = min((each.verdict for each in findings.values()), key=_WORST_FIRST.index)
    if len({tuple(each.lines) for each in findings.values()}) == 1 and worst is Verdict.OK:
        return findings[turn]
    lines = []
    for turn, finding in findings.items():
        lines += [f"Turn {turn!r}: {finding.lines[0]}", *finding.lines[1:]]
    return Finding(worst, *lines)


def _attempt(question: Question, bench: Bench, batches: list[Any]) -> Finding:
    try:
        return question(bench, batches)
    except Exception as error:  # the recipe has trained, so what it cannot do is the experiment
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        return Finding(Verdict.UNCHECKED, f"The step function did not work in this experiment: {reason}")
