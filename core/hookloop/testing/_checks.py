"""The checks. Each raises `Fault` with what it found, and its docstring says what to change."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from .._api.recipe import Mean
from .._base.containers import map_leaves
from .._base.errors import EngineError
from .._base.rng import seed_all
from .._plugins.validation import HOOKS
from . import _globals
from ._probes import Adder, DrawWatcher, GradModeWatcher, Saboteur, Scaler
from ._trial import (
    BATCHES,
    MOMENTS,
    ROWS,
    STATE,
    WEIGHTS,
    Batch,
    Fault,
    Recorder,
    Refusal,
    Subject,
    Trial,
    batches,
    classify,
    differences,
    may_refuse,
    optimizer,
    require_same,
    results,
    same,
)


def registers(subject: Subject) -> None:
    """Give the plugin a `name`, @hookimpl methods that take their hook's arguments, and an entry point
    of the same name. If an option has no default, give it a value."""
    first, second = subject.trial().plugin, subject.make()
    if first is second:
        raise Fault("the function gave the same instance twice; it has to make a new one")
    members = [inspect.getattr_static(first, name, None) for name in dir(first)]
    if not any(hasattr(getattr(member, "__func__", member), "hookloop_impl") for member in members):
        raise Fault(f"it has none of the hooks {', '.join(HOOKS)}")


def modes(subject: Subject) -> None:
    """`pre_step`, `run_ctx` and `report` also run in evaluation and forward, even before any training:
    look at `step.mode`. Undo what you do to the model. Assign a new `step.batch`, and leave the old one's
    tensors alone. An owner of `backward` or `optimizer_step` has to do that work."""
    subject.trial().use()
    trial = subject.trial()
    initial = trial.weights()
    trained = trial.train()[WEIGHTS]
    if same(initial, trained):
        raise Fault("training did not move the weights")
    if not _finite([trained, trial.use()]):
        raise Fault("the weights or the outputs are not finite")
    if not same(trained, trial.weights()):
        raise Fault("evaluate or forward changed the weights")
    if not trial.engine.run.model.training:
        raise Fault("the model was left in eval mode")
    if not same(trial.engine.run.recipe.train_data, batches()):
        raise Fault("the training data was changed in place")


def repeats(subject: Subject) -> None:
    """Keep state on the instance, not on the class or in the module. Draw random numbers from
    `run.generator(name)`, and let no clock decide a result."""
    first, second = subject.trial(), subject.trial()
    shared = _class_state(first.plugin)
    one, other = _seeded_outcome(first), _seeded_outcome(second)
    if shared == _class_state(first.plugin):  # else what differs in the logs is not just a clock
        one, other = results(one), results(other)
    require_same(one, other, "running again with a fresh instance")


def _seeded_outcome(trial: Trial) -> dict[str, Any]:
    seed_all(1)
    return trial.outcome()


def _class_state(plugin: object) -> str:
    return repr([(name, value) for kind in type(plugin).__mro__ for name, value in vars(kind).items()])


def order(subject: Subject) -> None:
    """Plugins of one stage run in the order of their names. Change gradients only at `Stage.NOISE` or
    later: at `UNSCALE` they may still be scaled, and `INSPECT` is for reading."""
    scales = not _replays(subject)  # the engine refuses a replay beside a scaler
    early, late = Scaler("(scaler)", scales), Scaler("{scaler}", scales)
    first = results(subject.trial(before=[early]).outcome())
    last = results(subject.trial(after=[late]).outcome())
    read = "the gradients that the other one read"
    require_same(
        first | {read: early.seen}, last | {read: late.seen}, "running after or before another plugin"
    )


def _replays(subject: Subject) -> bool:
    """Whether the plugin runs windows again, through the closure."""
    calls = []

    def counted(model: nn.Module, batch: Batch) -> Any:
        calls.append(batch)
        return classify(model, batch)

    trial = subject.trial(step=counted, eval_data=None)
    trial.train()
    return len(calls) > trial.engine.run.global_train_step


def generators(subject: Subject) -> None:
    """Draw from `run.generator(name)`, and never seed the global generators. They belong to the model
    and the data, and differ between ranks."""
    watcher = DrawWatcher()
    ends = []
    for seed, probes in enumerate([[watcher], []], 1):
        subject.trial(global_seed=seed, before=probes, epochs=1).train()
        ends.append(_globals.streams())
    if reseeded := [name for name in ends[0] if same(ends[0][name], ends[1][name])]:
        raise Fault(f"it seeds a global generator ({', '.join(reseeded).replace('cpu', 'torch')})")
    if watcher.places:
        raise Fault(f"it draws from a global generator in {' and in '.join(watcher.places)}")


def resume(subject: Subject) -> None:
    """Return everything that changes during training from `state_dict()`, as tensors, numbers, strings,
    lists and dicts, and put it back in `load_state_dict(state)`, which is called after `setup`."""

    def trial(**options: Any) -> Trial:
        def step(model: nn.Module, batch: Batch) -> Any:
            # The dev loss rises, which is when early stopping and its kin act on their state.
            loss = classify(model, batch)
            rise = 0 if model.training else made.engine.run.global_train_step
            return Mean(loss.total + rise * loss.count, loss.count)

        fields: dict[str, Any] = {"step": step, "eval_data": batches(1, seed=1), "eval_every": 2}
        made = subject.trial(before=[Saboteur(vetoed=[2])], **fields | options)
        return made

    whole = trial()
    expected = whole.outcome()
    # Mid-epoch, at an epoch's end, and one window before the end, unless the plugin ends the run sooner.
    end = whole.engine.run.global_train_step
    stops = {stop for stop in (BATCHES - 1, 2 * BATCHES, end - 1) if 0 < stop < end}
    recorder = Recorder(stops)
    for _ in range(len(stops) + 1):
        found = trial(run_dir="resumed", recorder=recorder).train()
    found |= trial(run_dir="resumed").use()
    if differences(expected, found):
        # A clock's readings differ between any two runs, so they say nothing about the resume.
        for label in set(differences(expected, trial().outcome())) - set(results(expected)):
            expected[label] = found[label] = None
        require_same(expected, found, "stopping and resuming")


def skips(subject: Subject) -> None:
    """Do what belongs to an update in a wrapper of `optimizer_step`, or in a transform after
    `Stage.INSPECT`: neither runs for a skipped one. In `report`, look at `event.skipped`. At `INSPECT`,
    gradients may be infinite or NaN."""
    start = BATCHES + 1
    outcomes = []
    for count in (1, 6):
        skipped = range(start + 1, start + count + 1)
        trial = subject.trial(
            before=[Saboteur(skipped, skipped[1::2])], recorder=Recorder([skipped[-1]]), eval_data=None
        )
        trained = trial.train()
        outcomes.append({label: trained[label] for label in (WEIGHTS, MOMENTS)} | trial.use())
    require_same(outcomes[0], outcomes[1], "skipping five more updates")
    spoiled = trial.train()
    if not _finite(spoiled[WEIGHTS]) or (
        _has_nan(spoiled[STATE]) and not _has_nan(subject.trial().train()[STATE])
    ):
        raise Fault("a skipped batch of NaN spoiled the weights or the plugin's state")


def accumulation(subject: Subject) -> None:
    """`pre_step`, `run_ctx` and `backward` run for each batch of a window: leave gradients alone there,
    and change them in `grad_transforms`. Or raise `EngineError` in `setup` if `run.recipe.accumulate > 1`."""
    adder = Adder()
    with may_refuse():
        trial = subject.trial(before=[adder], accumulate=BATCHES - 1)  # so the last window is short
    if not _finite(trial.outcome()[WEIGHTS]):
        raise Fault("with accumulation, the weights are not finite")
    if adder.wrong:
        raise Fault(f"the gradient of {adder.wrong[0]} is not the sum over the window's batches")


def optimizers(subject: Subject) -> None:
    """`optimizer_step` runs once for each optimizer: work on that one's parameters only. Elsewhere go
    through all of `run.optimizers`. Or raise `EngineError` in `setup` if there are several."""

    def halves(model: nn.Sequential) -> list[torch.optim.Optimizer]:
        return [optimizer(model[:2]), optimizer(model[2:])]

    with may_refuse():
        trial = subject.trial(optimizer=halves)
    initial, two = trial.weights(), results(trial.outcome())
    one = results(subject.trial().outcome())
    if differences(one, two, tolerance=1e-4):
        # A plugin that draws numbers for each optimizer, or replays the window, may well get other results.
        if not _replays(subject) and not differences(one, results(subject.trial(seed=1).outcome())):
            require_same(one, two, "splitting the parameters over two equal optimizers", tolerance=1e-4)
        if still := set(differences(initial, one[WEIGHTS])) - set(differences(initial, two[WEIGHTS])):
            raise Fault(f"with two optimizers, {min(still)} is never updated")


def turns(subject: Subject) -> None:
    """With a step that yields, `run_ctx`, `backward`, the transforms and `optimizer_step` run for each turn,
    which updates one optimizer and may be skipped alone. An event then has `d/loss` and `d/lr`, and no
    `loss` or `lr`. Or raise `EngineError`."""

    def single(model: nn.Module, batch: Batch) -> Any:
        yield "body", classify(model, batch)

    def several(model: nn.Module, batch: Batch) -> Any:
        for name in "head", "head", "body":
            loss = classify(model, batch)
            spoiled = model.training and name == "body" and batch["seq_idx"][0] == ROWS
            yield name, Mean(loss.total * torch.nan, loss.count) if spoiled else loss

    def halves(model: nn.Sequential) -> dict[str, torch.optim.Optimizer]:
        return {"body": optimizer(model[:2]), "head": optimizer(model[2:])}

    with may_refuse():
        one = subject.trial(step=single, optimizer=lambda m: {"body": optimizer(m)}, monitor="dev/body/loss")
        two = subject.trial(step=several, optimizer=halves, monitor="dev/body/loss")
    initial = two.weights()
    try:
        found, trained = one.train()[WEIGHTS], two.train()[WEIGHTS]
    except EngineError as error:  # that a step yields may show only when it runs
        raise Refusal(f"refused: {error}") from None
    plain = subject.trial().train()[WEIGHTS]
    require_same({WEIGHTS: plain}, {WEIGHTS: found}, "yielding the loss in place of returning it")
    if not _finite(trained):
        raise Fault("a skipped turn of NaN spoiled the weights")
    if still := set(differences(initial, plain)) - set(differences(initial, trained)):
        raise Fault(f"with several turns, {min(still)} is never updated")


class _Planted(Exception):
    pass


def cleanup(subject: Subject) -> None:
    """Change process-wide settings and the model only inside `run_ctx` or a wrapper, and put them back
    in a `finally` block. Let exceptions pass."""
    before = _globals.settings()
    watcher = GradModeWatcher()
    armed: list[BaseException] = []

    def spring(*_: object) -> None:
        if armed:
            raise armed.pop()

    def require_restored(when: str) -> None:
        for name, value in _globals.settings().items():
            if value != before[name]:
                raise Fault(f"after {when}, {name} is {value} and not {before[name]}")
        if watcher.leaked:
            raise Fault(f"after {when}, grad mode is not what it was")

    subject.trial(before=[watcher], epochs=1).outcome()
    require_restored("a run")
    for place, call in _PLACES.items():
        for kind in (_Planted, KeyboardInterrupt):
            trial = subject.trial(before=[watcher], recorder=Recorder([3]), **_wired(place, spring))
            weights = trial.train()[WEIGHTS]
            armed[:] = [planted := kind()]
            when = f"{'an exception' if kind is _Planted else 'Ctrl-C'} in {place}"
            try:
                call(trial)
            except kind as error:
                if error is not planted:
                    raise
            else:
                if not armed:
                    raise Fault(f"{when} was swallowed")
            armed.clear()
            require_restored(when)
            if call is not Trial.train and not same(weights, trial.weights()):
                raise Fault(f"after {when}, the model does not have its weights back")


_PLACES: dict[str, Callable[[Trial], object]] = {
    "the step function": Trial.train,
    "backward": Trial.train,
    "the optimizer": Trial.train,
    "evaluation": Trial.evaluate,
    "forward": Trial.forward,
}


def _wired(place: str, spring: Callable[..., None]) -> dict[str, Any]:
    """Recipe fields that call `spring` in one place."""

    def step(model: nn.Module, batch: Batch) -> Any:
        loss = classify(model, batch)
        if place != "backward":
            spring()
        elif isinstance(loss.total, torch.Tensor) and loss.total.requires_grad:
            loss.total.register_hook(spring)
        return loss

    def hooked(model: nn.Module) -> torch.optim.Optimizer:
        made = optimizer(model)
        made.register_step_pre_hook(spring)
        return made

    return {"optimizer": hooked} if place == "the optimizer" else {"step": step, "forward": spring}


def observer(subject: Subject) -> None:
    """An observer leaves the batch, the model, its gradients and the global random generators alone.
    It draws from `run.generator(name)`."""
    without = results(subject.trial(absent=True).outcome())
    require_same(without, results(subject.trial().outcome()), "adding the plugin")


def _numbers(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    numeric = torch.Tensor | np.ndarray | float
    map_leaves(lambda leaf: found.append(torch.as_tensor(leaf)) if isinstance(leaf, numeric) else None, value)
    return found


def _finite(value: Any) -> bool:
    return all(number.isfinite().all() for number in _numbers(value))


def _has_nan(value: Any) -> bool:
    return any(number.isnan().any() for number in _numbers(value))
