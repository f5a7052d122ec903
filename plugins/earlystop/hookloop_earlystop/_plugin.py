"""The plugin: counting the evaluations since the monitor last improved."""

import logging
import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, ClassVar

from hookloop import EngineError, Event, Run, hookimpl

log = logging.getLogger("hookloop.earlystop")


@dataclass(eq=False)
class EarlyStop:
    """Finishes the run when the recipe's monitor has stopped improving."""

    name: ClassVar[str] = "earlystop"

    patience: int = field(
        default=5, metadata={"help": "Finish after so many evaluations in a row without an improvement."}
    )
    min_delta: float = field(default=0.0, metadata={"help": "An improvement has to be larger than this."})

    def __post_init__(self) -> None:
        if isinstance(self.patience, bool) or not isinstance(self.patience, Integral):
            raise TypeError(f"patience must be a whole number, not {self.patience!r}")
        if self.patience < 1:
            raise ValueError(f"patience must be at least 1, not {self.patience}")
        if isinstance(self.min_delta, bool) or not isinstance(self.min_delta, Real):
            raise TypeError(f"min_delta must be a number, not {self.min_delta!r}")
        if not 0 <= self.min_delta < math.inf:
            raise ValueError(f"min_delta must be finite and 0 or more, not {self.min_delta}")

    @hookimpl
    def setup(self, run: Run) -> None:
        recipe, sets = run.recipe, run.eval_sets
        default = "dev" if "dev" in sets else next(iter(sets), "dev")
        self._monitor = recipe.monitor or f"{default}/loss"
        self._mode = recipe.monitor_mode if recipe.monitor else "min"
        self._best: float | None = None
        self._best_step = self._waited = 0
        self._counted_step: int | None = None

    @hookimpl
    def pre_train(self, run: Run) -> None:
        self._counted_step = None
        if not run.eval_sets:
            log.warning("the plugin earlystop goes by evaluations, and does nothing without eval_data")

    @hookimpl
    def report(self, run: Run, event: Event) -> None:
        if event.kind != "eval" or not self._counts(run, event):
            return
        if self._monitor not in event.metrics and not run.recipe.monitor and self._best is None:
            raise EngineError(
                f"the plugin earlystop finds no {self._monitor}; "
                f"set the recipe's monitor to one of {', '.join(event.metrics)}"
            )
        self._counted_step = run.global_train_step
        if self._improves(value := float(event.metrics.get(self._monitor, math.nan))):
            self._best, self._best_step, self._waited = value, run.global_train_step, 0
            return
        self._waited += 1
        if self._waited >= self.patience:
            run.finish(self._reason())
            self._waited = 0  # a run that is reopened gets the whole patience again

    def _counts(self, run: Run, event: Event) -> bool:
        """Whether this is one of training's evaluations, and has something new to say of the monitor."""
        # The keys of `Engine.evaluate` have no set's name.
        if not any(key.startswith(f"{name}/") for key in event.metrics for name in run.eval_sets):
            return False
        is_unscored = run.recipe.monitor and run.recipe.score_every > 1 and self._monitor not in event.metrics
        # A run's last evaluation is made again if it was not scored.
        return not is_unscored and run.global_train_step != self._counted_step

    def _improves(self, value: float) -> bool:
        if not math.isfinite(value) or self._best is None:
            return math.isfinite(value)
        return (self._best - value if self._mode == "min" else value - self._best) > self.min_delta

    def _reason(self) -> str:
        evaluations = f"{self._waited} evaluation{'s' * (self._waited > 1)}"
        if self._best is None:
            return f"{self._monitor} has not been finite in {evaluations}"
        return (
            f"{self._monitor} has not improved on {self._best:.5g} (step {self._best_step}) in {evaluations}"
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "monitor": self._monitor,
            "mode": self._mode,
            "best": self._best,
            "best_step": self._best_step,
            "waited": self._waited,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (state["monitor"], state["mode"]) == (self._monitor, self._mode):
            self._best, self._best_step, self._waited = state["best"], state["best_step"], state["waited"]
        else:  # another metric's best says nothing of this one
            self._best, self._best_step, self._waited = None, 0, 0
