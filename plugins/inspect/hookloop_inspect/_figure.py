"""Drawing curves: a panel for each quantity, and a colour for each run."""

import difflib
import math
import tempfile
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from hookloop import EngineError

from ._curves import Curve, Curves

_MOST_POINTS = 400
_TITLES = {"loss": "training loss", "lr": "learning rate", "grad_norm": "gradient norm"}
# Names of runs and metrics are text, whatever dollar signs they hold and whatever matplotlibrc says.
_SETTINGS: Any = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}


@dataclass(frozen=True)
class Panel:
    key: str
    evaluation: bool

    def curve(self, run: Curves) -> Curve | None:
        return (run.evaluation if self.evaluation else run.training).get(self.key)


def save(runs: dict[str, Curves], extra: tuple[str, ...], out: Path) -> None:
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # one for each letter that the font lacks
        figure = draw(runs, extra)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            # Whoever watches the picture of a running job never sees half of one.
            with tempfile.TemporaryDirectory(".tmp", ".plot.", out.parent) as scratch:
                figure.savefig(whole := Path(scratch, out.name), dpi=120)
                whole.replace(out)
        except OSError as error:
            raise EngineError(f"cannot write {out}: {error.strerror}") from None


def draw(runs: dict[str, Curves], extra: tuple[str, ...]) -> Figure:
    panels = _panels(list(runs.values()), extra)
    columns = len(panels) if len(panels) <= 3 else 2 if len(panels) == 4 else 3
    rows = math.ceil(len(panels) / columns)
    figure = Figure(
        figsize=(max(5 * columns, 7), 3.4 * rows + 0.3 * math.ceil(len(runs) / 2)), layout="constrained"
    )
    styles: list[dict[str, Any]] = [
        {"color": f"C{i % 10}", "linestyle": ["-", "--", ":", "-."][i // 10 % 4]} for i in range(len(runs))
    ]
    first = None
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place, sharex=first)
        first = first or axes
        _draw_panel(axes, panel, list(zip(runs.values(), styles, strict=True)))
    handles = [Line2D([], [], **style) for style in styles]
    names = [_printable(name) for name in runs]
    if any(run.skipped for run in runs.values()):
        handles.append(Line2D([], [], color="gray", marker="x", linestyle=""))
        names.append("skipped update")
    across = max(1, int(figure.get_figwidth() * 11) // (min(max(map(len, names)), 50) + 8))
    legend = figure.legend(
        handles, ["run"] * len(names), loc="outside upper center", ncols=across, frameon=False
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(textwrap.fill(name, 50))  # given to legend(), a leading underscore hides the entry
    return figure


def _panels(runs: list[Curves], extra: tuple[str, ...]) -> list[Panel]:
    known = {key: Panel(key, False) for run in runs for key in run.training}
    known |= {key: Panel(key, True) for run in runs for key in run.evaluation}
    if not known:
        raise EngineError("there is nothing to draw: no step has been written yet")
    for key in extra:
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(sorted(known))}"
            raise EngineError(f"unknown metric {key!r}; {hint}")
    losses = [key for key, panel in known.items() if panel.evaluation and key.endswith("/loss")]
    keys = [key for run in runs if "loss" not in run.training for key in (*run.training, *run.skipped)]
    turns = ["", *dict.fromkeys(key.removesuffix("loss") for key in keys if key.endswith("/loss"))]
    known |= {
        key: Panel(key, False) for key in keys if key not in known and key != "loss"
    }  # skipped each time
    training, rates, norms = ([turn + key for turn in turns] for key in ("loss", "lr", "grad_norm"))
    wanted = dict.fromkeys([*training, *losses, *rates, *norms, *extra])
    return [known[key] for key in wanted if key in known] or list(known.values())


def _draw_panel(axes: Axes, panel: Panel, runs: list[tuple[Curves, dict[str, Any]]]) -> None:
    low, high = math.inf, -math.inf
    for run, style in runs:
        if skipped := run.skipped.get(panel.key):
            steps = _thin(np.asarray(skipped), np.asarray(skipped))[2]
            at_foot = axes.get_xaxis_transform()
            axes.plot(steps, np.full(len(steps), 0.03), "x", color=style["color"], transform=at_foot)
        if (curve := panel.curve(run)) is None:
            continue
        steps, mean, least, most = _thin(np.asarray(curve.steps), np.asarray(curve.values))
        marker = "o" if len(steps) <= (50 if panel.evaluation else 1) else None
        axes.plot(steps, mean, marker=marker, markersize=4, linewidth=1.2, **style)
        if len(steps) < len(curve.steps):  # a mean would hide the spikes
            axes.fill_between(steps, least, most, color=style["color"], alpha=0.18, linewidth=0)
        low, high = min(low, least.min()), max(high, most.max())
    if panel.key.rpartition("/")[2] != "lr" and low > 0 and high > 30 * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=True))
    axes.set_title(_printable(_TITLES.get(panel.key, panel.key)))
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _thin(steps: Any, values: Any) -> tuple[Any, Any, Any, Any]:
    """At most so many points as a picture can show: each bin's step, mean, least and most."""
    starts = np.arange(0, len(steps), math.ceil(len(steps) / _MOST_POINTS))
    counts = np.diff(starts, append=len(steps))
    means = [np.add.reduceat(each, starts) / counts for each in (steps, values)]
    return means[0], means[1], np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text)
