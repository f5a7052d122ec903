"""Running the checks, and putting what they find into words."""

import tempfile
import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .._base.errors import EngineError, suggest
from .._plugins import registry
from . import _checks, _globals, _ranks
from ._trial import Refusal, Subject, explain, maker

Check = Callable[[Subject], None]

# What each check promises, and the earlier one without which its comparison would mean nothing.
CHECKS: dict[Check, tuple[str, str | None]] = {
    _checks.registers: ("it registers cleanly", None),
    _checks.modes: ("train, evaluate and forward run", "registers"),
    _checks.repeats: ("two fresh instances agree", "modes"),
    _checks.order: ("the order of plugins does not matter", "repeats"),
    _checks.generators: ("the global random generators stay the model's", "modes"),
    _checks.resume: ("resume is bit-exact", "repeats"),
    _checks.skips: ("a skipped update moves nothing", "repeats"),
    _checks.accumulation: ("accumulation works or is refused at start", "modes"),
    _checks.optimizers: ("two optimizers work or are refused at start", "repeats"),
    _checks.turns: ("a step that yields works or is refused", "repeats"),
    _checks.cleanup: ("global state is restored, also after an exception", "modes"),
    _checks.observer: ("it only observes", "modes"),
    _ranks.ranks: ("two ranks stay equal", "modes"),
    _ranks.shards: ("shards give what replicas do", "ranks"),
}
NAMES = [check.__name__ for check in CHECKS]


@dataclass
class Result:
    """The outcome of one check."""

    name: str
    promise: str
    status: Literal["ok", "FAILED", "warning", "not run"]
    details: Sequence[str] = ()

    def __str__(self) -> str:
        lines = [f"{self.status:<8}{self.name:<14}{self.promise}"]
        for line in "\n".join(self.details).splitlines():
            lines += textwrap.wrap(line, 92, break_long_words=False, break_on_hyphens=False)
        return f"\n{' ' * 8}".join(lines)


def run_checks(
    plugin: object,
    *,
    observer: bool,
    ranks: bool,
    beside: Sequence[object],
    skip: Collection[str],
) -> Iterator[Result]:
    if isinstance(beside, str) or isinstance(skip, str):
        raise EngineError("beside and skip must be lists, not strings")
    for name in skip:
        if name not in NAMES:
            raise EngineError(f"unknown check {name!r}{suggest(name, NAMES)}")
    requested = {"observer": observer, "ranks": ranks, "shards": ranks and _can_shard()}
    blockers: dict[str | None, str] = {}
    for check, (promise, needs) in CHECKS.items():
        name = check.__name__
        if not requested.get(name, True):
            continue
        if needs in blockers:
            blockers[name] = blockers[needs]
            yield Result(name, f"{promise} (mend {blockers[name]!r} first)", "not run")
        elif name in skip:
            yield Result(name, f"{promise} (skipped on request)", "not run")
        else:
            result = _run(check, promise, plugin, beside)
            if result.status == "FAILED":
                blockers[name] = name
                # A plugin need not work under sharding, unless it is checked beside the plugin for that.
                if name == "shards" and not any(_ranks.is_sharding(maker(each)()) for each in beside):
                    result.status = "warning"
            yield result


def _can_shard() -> bool:
    return _ranks.SHARD in registry.installed()


def _run(check: Check, promise: str, plugin: object, beside: Sequence[object]) -> Result:
    with tempfile.TemporaryDirectory(prefix="hookloop-check-") as folder, _globals.preserved():
        try:
            check(Subject(maker(plugin), [maker(each) for each in beside], Path(folder)))
        except Refusal as refusal:
            return Result(check.__name__, promise, "ok", [str(refusal)])
        except Exception as error:
            advice = " ".join((check.__doc__ or "").split())
            return Result(
                check.__name__, promise, "FAILED", [f"found: {explain(error)}", f"change: {advice}"]
            )
    return Result(check.__name__, promise, "ok")
