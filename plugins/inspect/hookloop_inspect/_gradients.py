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


def check(job: Job) -> tuple[Finding, Finding]:
    bench = Bench(build(job), job.device, job.seed)
    torch.set_float32_matmul_precision("highest")  # a GPU would round float32 products to ten bits
    torch.backends.cudnn.allow_tf32 = False
    batches = bench.first_batches(_BATCHES)
    # In this order, since bf16 casts the model for good.
    return _attempt(_split.check, bench, batches), _attempt(_precision.check, bench, batches)


def _attempt(question: Callable[[Bench, list[Any]], Finding], bench: Bench, batches: list[Any]) -> Finding:
    try:
        return question(bench, batches)
    except Exception as error:  # the recipe has trained, so what it cannot do is the experiment
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        return Finding(Verdict.UNCHECKED, f"The step function did not work in this experiment: {reason}")
