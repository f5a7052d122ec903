"""Optimizers and schedulers of other packages, which expect to be called in their own way."""

import pytest
import torch
from torch import nn

from hookloop import Engine, EngineError, Recipe, hookimpl
from kit import Events, Slope, apply, assert_same_weights, cross_entropy, descend, descent, network, points


class Remembering(torch.optim.SGD):
    """Like Opacus's: it gathers gradients beside `.grad`, and forgets them in `zero_grad`."""

    def __init__(self, model):
        super().__init__(model.parameters(), 1.0)
        self.weight, self.gathered = model.weight, []
        self.weight.register_hook(self.gathered.append)

    def step(self, closure=None):
        self.weight.grad = sum(self.gathered)
        super().step()

    def zero_grad(self, set_to_none=True):
        self.gathered.clear()
        super().zero_grad(set_to_none)


def test_an_optimizer_of_its_own_zero_grad_gets_that_called():
    assert descend([1, 2, float("nan"), 4], optimizer=lambda model: Remembering(model)) == [-7]


class Sam(torch.optim.SGD):
    def step(self, closure):
        weights = self.param_groups[0]["params"]
        climbs = [0.05 * weight.grad.sign() for weight in weights]
        torch._foreach_add_([weight.data for weight in weights], climbs)
        closure()
        torch._foreach_sub_([weight.data for weight in weights], climbs)
        super().step()


def test_sharpness_aware_steps_equal_the_loop_by_hand():
    batches = list(torch.utils.data.DataLoader(points(), 8))
    expected = network()
    optimizer = Sam(expected.parameters(), 0.1)
    for batch in batches:

        def closure(batch=batch):
            optimizer.zero_grad()
            cross_entropy(expected, batch).backward()

        closure()
        optimizer.step(closure)
    model = network()
    recipe = Recipe(
        model=model, step=cross_entropy, optimizer=Sam(model.parameters(), 0.1), train_data=batches
    )
    Engine(recipe, device="cpu").train()
    assert_same_weights(model, expected)


class Told:
    """The protocol of timm's schedulers."""

    def __init__(self, optimizer, by_epoch):
        self.optimizer, self.by_epoch = optimizer, by_epoch

    def step(self, epoch, metric=None):
        if self.by_epoch:
            self.optimizer.param_groups[0]["lr"] = 0.5**epoch

    def step_update(self, num_updates, metric=None):
        if not self.by_epoch:
            self.optimizer.param_groups[0]["lr"] = 0.5**num_updates

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(("by_epoch", "rates"), [(True, [1, 1, 0.5, 0.5]), (False, [1, 0.5, 0.25, 0.125])])
def test_a_scheduler_that_is_told_the_time_also_across_a_resume(by_epoch, rates, tmp_path):
    events = Events()
    for epochs in 1, 2:
        scheduler = lambda optimizer: Told(optimizer, by_epoch)  # noqa: E731
        descent([1, 1], [events], lr_scheduler=scheduler, epochs=epochs, run_dir=tmp_path).train()
    assert events.values("lr") == rates


def test_a_scheduler_whose_step_needs_more_is_refused_at_start():
    class Needy(torch.optim.lr_scheduler.ConstantLR):
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def step(self, loss): ...

    with pytest.raises(EngineError, match=r"Needy\.step.*'loss'"):
        descent([1], lr_scheduler=Needy)


class Owner:
    name = "owner"

    @hookimpl
    def optimizer_step(self, step, optimizer):
        if step.batch == 2:
            step.skip("non-finite, to my mind")
        else:
            optimizer.step()


class Wrapper:
    name = "wrapper"

    @hookimpl(wrapper=True)
    def optimizer_step(self, step):
        step.skip("non-finite, to my mind", when=step.batch[0] == 2)
        return (yield)


@pytest.mark.parametrize(
    "plugins", [[Owner()], [Wrapper()], [Wrapper(), "bf16"]], ids=["owner", "wrapper", "both"]
)
def test_a_veto_in_optimizer_step_is_a_skip_and_never_a_stop(plugins):
    engine = descent([1, 2, 4], [*plugins, events := Events()], on_nonfinite="stop")
    engine.train()
    assert (engine.run.model.weight.item(), engine.run.updates, engine.run.skipped) == (-5, 2, 1)
    assert [event.skipped for event in events.windows] == [None, "non-finite, to my mind", None]


class Interrupting:
    name = "interrupting"

    def __init__(self, place):
        self.place = place

    def at(self, place, step):
        if place == self.place and step.index == 1:
            self.place = None
            raise KeyboardInterrupt

    @hookimpl(wrapper=True)
    def optimizer_step(self, step):
        self.at("before", step)
        yield
        self.at("after", step)

    @hookimpl(wrapper=True)
    def backward(self, step):
        yield
        self.at("backward", step)


@pytest.mark.parametrize("place", ["backward", "before", "after", "inside"])
def test_an_interrupt_neither_repeats_a_batch_nor_loses_one(place):
    model = Slope()
    optimizer, steps = torch.optim.SGD(model.parameters(), 1.0, fused=True), []

    def inside(*arguments):
        steps.append(None)
        if place == "inside" and len(steps) == 2:
            raise KeyboardInterrupt

    optimizer.register_step_post_hook(inside)
    recipe = Recipe(model=model, step=apply, optimizer=optimizer, train_data=[1.0, 10.0, 100.0])
    engine = Engine(recipe, plugins=[] if place == "inside" else [Interrupting(place)], device="cpu")
    with pytest.raises(KeyboardInterrupt):
        engine.train()
    engine.train()
    assert (model.weight.item(), engine.run.updates, engine.run.global_train_step) == (-111, 3, 3)


def test_a_scheduler_that_cannot_follow_an_added_group_says_what_can():
    class Add:
        name = "add"

        @hookimpl
        def pre_step(self, run):
            run.optimizers[0].add_param_group({"params": nn.Linear(1, 1).parameters()})

    class Strict(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            return [rate for rate, _ in zip(self.base_lrs, self.optimizer.param_groups, strict=True)]

    with pytest.raises(ValueError, match="only a `schedule` follows"):
        descend([1], [Add()], lr_scheduler=Strict)
