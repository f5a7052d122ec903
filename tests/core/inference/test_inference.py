"""Evaluation and forward passes."""

import random

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from hookloop import Engine, EngineError, Mean, Recipe, hookimpl
from kit import Events, Slope, assert_same_weights, cross_entropy, network, points


def engine_for(model=None, step=cross_entropy, plugins=(), **fields):
    return Engine(Recipe(model=model or network(), step=step, **fields), plugins=plugins, device="cpu")


def counted(model, batch):
    return Mean(cross_entropy(model, batch) * len(batch[0]), len(batch[0]))


def test_evaluation_is_the_mean_over_all_items():
    expected = cross_entropy(network().eval(), points()[:]).item()
    assert engine_for(step=counted).evaluate(DataLoader(points(), 7)) == {"loss": approx(expected)}


def test_evaluation_leaves_every_stream_and_flag_as_it_was():
    def step(model, batch):
        return cross_entropy(model, batch) * (random.random() + np.random.rand() + torch.rand(()))

    def trained(evaluates):
        random.seed(1)
        np.random.seed(1)
        model, shared = network(batch_norm=True), torch.Generator().manual_seed(1)
        model[1].eval()
        train, dev = (DataLoader(points(), 6, shuffle=True, generator=shared) for _ in range(2))
        fields = {"eval_data": dev, "eval_every": 3} if evaluates else {}
        engine_for(model, step, train_data=train, epochs=2, **fields).train()
        assert [module.training for module in model] == [True, False, True, True, True]
        return model

    assert_same_weights(trained(True), trained(False))


def test_hooks_fire_in_every_mode():
    seen = []

    class Watch:
        name = "watch"

        @hookimpl
        def pre_step(self, run, step):
            seen.append(
                (step.mode, step.index, run.data is data, run.model.training, torch.is_grad_enabled())
            )

        @hookimpl
        def run_ctx(self):
            return torch.autocast("cpu")

    data, events = [torch.ones(1, 5)] * 2, Events()
    engine = engine_for(None, lambda m, b: m(b).element_size(), [Watch(), events], forward=lambda m, b: m(b))
    assert engine.evaluate(data) == {"loss": 2}
    assert [row["output"].dtype for row in engine.forward(data)] == [np.float32] * 2
    assert seen == [(mode, index, True, False, False) for mode in ("eval", "forward") for index in (0, 1)]
    assert [event.kind for event in events.all] == ["step", "step", "eval", "end", "step", "step", "end"]


def test_forward_gives_a_row_per_sequence_without_padding():
    def forward(model, batch):
        return {"y": batch["x"], "y_len": batch["x_len"], "peak": batch["x"].amax(1), "text": ["p", "q"]}

    batch = {"x": torch.tensor([[1, 2], [3, 0]]), "x_len": torch.tensor([2, 1])}
    batch |= {"seq_tag": ["a", "b"], "seq_idx": torch.tensor([4, 5])}
    found = list(engine_for(forward=forward).forward([batch]))
    assert [{key: np.asarray(value).tolist() for key, value in row.items()} for row in found] == [
        {"y": [1, 2], "peak": 2, "text": "p", "seq_tag": "a", "seq_idx": 4},
        {"y": [3], "peak": 3, "text": "q", "seq_tag": "b", "seq_idx": 5},
    ]
    found[0]["y"] += 1
    assert batch["x"][0, 0] == 1


def test_forward_is_lazy_and_the_caller_sees_nothing_changed_between_rows():
    def endless():
        while True:
            yield None

    engine, before = engine_for(forward=lambda model, batch: torch.rand(1, 4)), torch.get_rng_state()
    results = engine.forward(endless())
    first, second = next(results), next(results)
    assert first["output"].tolist() != second["output"].tolist()
    assert (
        engine.run.model.training and torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), before)
    )


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (None, "no `forward`"),
        (lambda m, b: torch.ones(()), "batch-first tensor"),
        (lambda m, b: (torch.ones(2), torch.ones(2)), "batch-first tensor"),
        (lambda m, b: torch.ones(3, 2), "one row per sequence"),
        (lambda m, b: {"y": torch.ones(2, 3), "y_len": torch.tensor([3, 4])}, "y_len is 4"),
    ],
)
def test_a_bad_forward_is_named(forward, message):
    with pytest.raises(EngineError, match=message):
        list(engine_for(forward=forward).forward([{"seq_tag": ["a", "b"]}]))


def cramped(function, most):
    """Asks the real allocator for too much whenever the batch has more than `most` rows."""

    def limited(model, batch):
        torch.empty(2**60 if len(batch[0]) > most else 1)
        return function(model, batch)

    return limited


@pytest.mark.parametrize("step", [cross_entropy, counted])
def test_evaluation_splits_a_batch_that_does_not_fit(step, caplog):
    data = DataLoader(points(16), 11)
    assert engine_for(step=cramped(step, 5)).evaluate(data) == approx(engine_for(step=step).evaluate(data))
    assert [message.partition("splitting ")[2] for message in caplog.messages] == [
        "[float32[11, 5], int64[11]]",
        "[float32[6, 5], int64[6]]",
    ]


def test_forward_splits_a_batch_and_its_tags():
    batch = {0: torch.arange(5), "seq_tag": list("abcde"), "num_seqs": 5}
    results = engine_for(forward=cramped(lambda model, batch: batch[0], 1)).forward([batch])
    assert [(row["seq_tag"], row["output"]) for row in results] == list(zip("abcde", range(5), strict=True))


@pytest.mark.parametrize("batch", [[torch.ones(1, 2)], [torch.ones(4, 2), torch.ones(2)]])
def test_what_cannot_be_split_fails_with_its_shapes(batch):
    with pytest.raises(RuntimeError, match=r"(?s)one sequence or.*batch-first.*float32\["):
        engine_for(Slope(), cramped(None, 0)).evaluate([batch])


def test_a_model_without_parameters_can_be_evaluated():
    assert engine_for(nn.ReLU(), lambda model, batch: model(batch)).evaluate(torch.tensor([-2.0, 4.0])) == {
        "loss": 2
    }


@pytest.mark.parametrize(("size", "rank", "expected"), [(5, 0, [0, 3]), (5, 2, [2]), (1, 0, [0]), (1, 2, [])])
def test_a_samplers_padding_gives_no_rows(size, rank, expected):
    sampler = DistributedSampler(data := torch.arange(size), 3, rank, shuffle=False)
    engine = engine_for(forward=lambda model, batch: batch)
    assert [row["output"] for row in engine.forward(DataLoader(data, 2, sampler=sampler))] == expected
    assert len(sampler) == len(list(sampler)) == -(-size // 3)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_result_gives_a_row_for_each_sequence(layout):
    nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=layout)
    engine = engine_for(forward=lambda model, batch: {"frames": batch, "count": torch.tensor([2, 3])})
    assert [(row["frames"].shape, row["count"]) for row in engine.forward([nested])] == [
        ((2, 4), 2),
        ((3, 4), 3),
    ]


@pytest.mark.parametrize("number", [8, torch.tensor(8)])
def test_a_split_for_memory_never_counts_a_number_of_the_whole_batch_twice(number):
    def evaluate(loss):
        def step(model, batch):
            if len(batch["x"]) > 2:
                raise torch.OutOfMemoryError("a made-up lack of memory")
            return loss(batch["x"].sum(), batch)

        engine = Engine(Recipe(model=nn.Linear(1, 1), step=step), device="cpu")
        return engine.evaluate([{"x": torch.ones(8), "ntokens": number, "rate": 2}])["loss"]

    assert evaluate(lambda total, batch: Mean(total * batch["rate"], len(batch["x"]))) == 2
    for loss in (
        (lambda total, batch: Mean(total, batch["ntokens"])),
        (lambda total, batch: total / batch["ntokens"]),
    ):
        with pytest.raises(torch.OutOfMemoryError, match="halves would not add up"):
            evaluate(loss)
