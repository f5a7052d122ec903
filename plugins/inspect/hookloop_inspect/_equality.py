"""Where two trial runs first differ, and the likely cause."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from ._finding import Finding, Verdict, listing, percent
from ._record import Marks, Record, Window

# In the order of cause and effect.
_PARTS = {
    "start": "the initial weights",
    "batch": "the data",
    "input": "the batch as plugins leave it",
    "lr": "the learning rate",
    "loss": "the loss",
    "gradient": "the gradient",
    "weights": "the updated weights",
    "evaluation": "the evaluation",
    "end": "when training ends",
}
_ROUNDING = 1e-4
_GROWN_ROUNDING = 0.05  # after a few updates, by optimizers that divide by small numbers

_UNSEEDED = (
    "an unseeded generator (numpy's default_rng(), random.Random(), torch.seed()), the time or a process id"
)
_TWO_RUNS = {
    "start": f"the model is initialised from {_UNSEEDED}. Use the global generators, which are seeded.",
    "batch": f"the data is made, shuffled or augmented with {_UNSEEDED}.",
    "input": f"a plugin's pre_step uses {_UNSEEDED}.",
    "lr": f"the schedule uses {_UNSEEDED}.",
    "loss": f"the model or the step function uses {_UNSEEDED}.",
    "gradient": f"backward or a plugin's gradient transform uses {_UNSEEDED}.",
    "weights": f"the optimizer or a plugin uses {_UNSEEDED}. Plugins have run.generator().",
    "evaluation": f"the evaluation data or the step function uses {_UNSEEDED}.",
    "end": "a plugin stops the run by the clock or by chance.",
}
_PLUGIN = "Give it state_dict and load_state_dict."
_RESUMED = {
    "batch": "the data keeps state that is not saved: a counter, a list shuffled in place, a hidden "
    "generator, or persistent workers. Derive the order from set_epoch(epoch), or give the data state_dict "
    "and load_state_dict.",
    "input": f"a plugin's pre_step keeps state that is not saved. {_PLUGIN}",
    "lr": "the schedule counts its own calls, or a scheduler's state is not saved. Compute the rate from the "
    "schedule's arguments.",
    "loss": "the model or the step function keeps state that is not saved, such as a counter, a generator "
    "or a carried hidden state. Keep it in a persistent buffer, in get_extra_state, or in a plugin's "
    "state_dict.",
    "gradient": f"a plugin or a gradient hook keeps state that is not saved. {_PLUGIN}",
    "weights": f"the optimizer or a plugin keeps state that is not saved. {_PLUGIN}",
    "evaluation": "the model, the step, a plugin or the evaluation data keeps state that is not saved.",
    "end": f"a plugin that stops the run keeps state that is not saved. {_PLUGIN}",
}


@dataclass
class Difference:
    window: int
    """The window's number from 1, or 0 for the time before the first."""
    part: str
    sizes: dict[str, float]
    """Each value that differs, with its relative distance."""
    clues: list[str]
    turn: str | None = None

    def lines(self) -> list[str]:
        name, size = next(iter(self.sizes.items()))
        where = f" of update {self.window}" if self.window and self.part != "end" else ""
        where += f", in the turn {self.turn!r}" if self.turn else ""
        sized = self.part not in ("batch", "input") and 1e-20 < size < math.inf
        details = ", ".join(filter(None, [name, f"by about {percent(size)}" * sized]))
        first = f"First difference: {_PARTS[self.part]}{where}" + (f" ({details})." if details else ".")
        return [first, f"Also different: {listing(self.clues, 4)}." * bool(self.clues)]


def first_difference(one: Record, other: Record, *, exact: bool = True) -> Difference | None:
    """The earliest difference, or None. Without `exact`, only one that rounding cannot explain."""
    if sizes := _differing(one.start, other.start):
        return Difference(0, "start", sizes, [])
    pairs = list(zip(one.windows, other.windows, strict=False))
    for number, (ours, theirs) in enumerate(pairs, 1):
        for turn, part, sizes in _compared(ours, theirs, exact):
            if sizes and (exact or part in ("batch", "lr") or max(sizes.values()) > _GROWN_ROUNDING):
                # An evaluation finds things as the next window does.
                near = pairs[min(number, len(pairs) - 1)] if part == "evaluation" else (ours, theirs)
                return Difference(number, part, sizes, list(_differing(near[0].clues, near[1].clues)), turn)
    return None if len(one.windows) == len(other.windows) else Difference(0, "end", {"": math.inf}, [])


def _compared(
    ours: Window, theirs: Window, exact: bool
) -> Iterator[tuple[str | None, str, dict[str, float]]]:
    """The differences in each part of a window, causes before effects, and so turns before the loss."""
    for part in _PARTS if exact else ("batch", "lr", "loss", "evaluation"):
        if part == "loss" and exact:
            for one, other in zip(ours.turns, theirs.turns, strict=False):
                for inner in "loss", "gradient", "weights":
                    yield one.name, inner, _differing(one.parts.get(inner, {}), other.parts.get(inner, {}))
        yield None, part, _differing(ours.parts.get(part, {}), theirs.parts.get(part, {}))


def _differing(ours: Marks, theirs: Marks) -> dict[str, float]:
    sizes = {
        name: ours[name].distance(theirs[name]) if name in ours and name in theirs else math.inf
        for name in ours | theirs
    }
    return {name: size for name, size in sizes.items() if size}


def repeated(whole: Record, difference: Difference | None, *, hashing: bool) -> Finding:
    """The finding on two runs. `hashing` says that they agree if both hash strings alike."""
    if difference is None:
        return Finding(Verdict.OK, f"Bit for bit, over {len(whole.windows)} updates in two processes.")
    if _is_rounding(whole, difference):
        advice = "Some kernels add in no fixed order; torch.use_deterministic_algorithms(True) prevents that."
        return Finding(Verdict.EXPECTED, *difference.lines(), advice)
    cause = _TWO_RUNS[difference.part]
    if hashing:
        cause = (
            "the order of a set of strings, or hash(), which change from process to process. Use sorted()."
        )
    return Finding(Verdict.FAULT, *difference.lines(), f"Likely cause: {cause}")


def _is_rounding(record: Record, difference: Difference) -> bool:
    # Not the largest: a gradient that is zero but for rounding can differ by any factor.
    size = statistics.median_low(difference.sizes.values())
    if record.device == "cpu":  # where only a few backward kernels race, and only among threads
        return record.threads > 1 and difference.part == "gradient" and size < _ROUNDING
    return size < _GROWN_ROUNDING and difference.part in ("loss", "gradient", "weights", "evaluation")


def resumed(whole: Record, record: Record, stop: int, *, exact: bool) -> Finding:
    difference = first_difference(whole, record, exact=exact)
    where = f"stopped after update {stop}, in epoch {whole.windows[stop - 1].epoch}"
    if difference is None:
        how = "Bit for bit" if exact else "The same data and rates, and losses as close as two runs have"
        return Finding(Verdict.OK, f"{how}: {where}, and resumed in a new process.")
    cause = _RESUMED.get(difference.part, _TWO_RUNS[difference.part])
    said = [f"On resuming, the engine said: {warning}" for warning in record.warnings[:2]]
    return Finding(
        Verdict.FAULT, f"The run was {where}.", *difference.lines(), f"Likely cause: {cause}", *said
    )
