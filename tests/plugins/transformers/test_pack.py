"""Packing gives the padded batch's loss and gradient in one call, or refuses."""

import math
import random

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import BatchEncoding

from hookloop import Engine, EngineError, Mean, Recipe
from hookloop.data import Batches
from hookloop_microbatch import Microbatch
from hookloop_recompute import Recompute
from hookloop_transformers._layout import Span, cheapest_rows
from kit import Interrupt, assert_same_weights
from pretrained import (
    assert_like_one_batch,
    assert_same_update,
    by_hand,
    engine_for,
    model_of,
    own_loss,
    text,
)

LENGTHS = [40, 3, 20, 9, 5, 2, 30, 11]
BATCH = text(LENGTHS)


def calls_of(model):
    """Gains the shape of each call in training."""
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda module, given: shapes.append(given[0].shape) if module.training else None
    )
    return shapes


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"attn_implementation": "eager"}),
        ("gpt2", {"n_positions": 40}),
        ("mistral", {}),
        ("mixtral", {}),
        ("gpt_neox", {}),
    ],
)
def test_the_update_is_that_of_the_sequences_on_their_own(family, options, left):
    shapes = calls_of(model := model_of(family, **options))
    assert_like_one_batch(model, BATCH, [text(LENGTHS, left)], "pack")
    by_hand, packed = shapes
    assert by_hand.numel() == 320 and packed.numel() <= (160 if family == "gpt2" else 130)


@pytest.mark.parametrize("seed", range(5))
def test_each_sequence_is_in_one_row_and_little_padding_is_left(seed):
    draw = random.Random(seed)
    spans = [Span(row, 0, int(draw.lognormvariate(4, 0.6))) for row in range(64)]
    rows = cheapest_rows(spans, 2304, math.inf)
    assert sorted(span.row for row in rows for span in row) == list(range(64))
    widths = [sum(span.length for span in row) for row in rows]
    assert sum(widths) > 0.94 * len(rows) * max(widths)


def weighted(model, batch):
    logits = model(**{key: batch.get(key) for key in ("input_ids", "attention_mask", "position_ids")}).logits
    losses = cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none")
    return (losses * batch["weights"][:, 1:]).sum() / (batch["labels"][:, 1:] != -100).sum()


def test_a_steps_own_loss_and_other_tensors_by_token_are_packed_too():
    batch = BATCH | {"weights": torch.rand(8, 40)}
    assert_like_one_batch(model_of(), batch, [batch], "pack", step=weighted)


def test_a_routers_loss_counts_no_filling():
    model = model_of("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    assert_like_one_batch(model, BATCH, [BATCH], "pack")


def test_a_batch_encoding_keeps_its_attributes():
    def step(model, batch):
        return model(batch.input_ids, batch.attention_mask, batch.get("position_ids"), labels=batch.labels)

    batch = BatchEncoding(BATCH)
    assert_like_one_batch(model_of(), batch, [batch], "pack", step=step)
    assert batch.input_ids is BATCH["input_ids"]


def test_masked_prompts_shift_labels_and_rows_without_labels():
    labels = BATCH["labels"].masked_fill(torch.arange(40) < 6, -100)
    for batch in BATCH | {"labels": labels}, BATCH | {"shift_labels": labels.roll(-1, 1)}:
        assert_like_one_batch(model_of(), batch, [batch], "pack")


def test_batches_that_have_lengths_and_no_mask():
    items = [
        dict.fromkeys(("input_ids", "labels"), BATCH["input_ids"][row, :n]) for row, n in enumerate(LENGTHS)
    ]
    shapes = calls_of(model := model_of())
    assert_like_one_batch(model, BATCH, list(Batches(items, max_seqs=8)), "pack")
    assert shapes[-1].numel() <= 130


@pytest.mark.parametrize(("limit", "calls"), [(None, 1), (160, 2)])
def test_microbatch_cuts_only_to_fit(limit, calls):
    shapes = calls_of(model := model_of())
    assert_like_one_batch(model, BATCH, [BATCH], "pack", Microbatch(overhead=1, max_frames=limit))
    assert len(shapes[1:]) == calls and sum(shape.numel() for shape in shapes[1:]) <= 150


def test_a_packed_batch_that_runs_out_of_memory_is_cut():
    def step(model, batch):
        if batch["input_ids"].numel() > 100:
            raise torch.OutOfMemoryError("a made-up lack of memory")
        return model(**batch)

    start, (_, reference) = model_of(), by_hand(model := model_of(), BATCH)
    engine_for(model, [BATCH], "pack", "microbatch", step=step).train()
    assert_same_update(model, reference, start)


@pytest.mark.parametrize("blocks", [None, "model"], ids=["layers", "the whole backbone"])
def test_a_replay_keeps_the_sequences_apart_too(blocks):
    assert_like_one_batch(model_of(), BATCH, [BATCH], "pack", Recompute(blocks))


def test_forward_gets_the_padded_batch():
    recipe = Recipe(model=model_of(), step=own_loss, forward=lambda model, batch: batch["attention_mask"])
    assert [row["output"].sum() for row in Engine(recipe, plugins=["pack"]).forward([BATCH])] == LENGTHS


def test_a_resume_is_exact_though_it_checks_again(tmp_path):
    def train(*plugins, run_dir=None):
        data = [text(LENGTHS, seed=n) for n in range(3)]
        recipe = Recipe(model=model_of(attention_dropout=0.3), step=own_loss, train_data=data)
        Engine(recipe, plugins=["pack", *plugins], run_dir=run_dir, device="cpu").train()
        return recipe.model

    train(Interrupt(1), run_dir=tmp_path)
    assert_same_weights(train(run_dir=tmp_path), train())


def mean_of_rows(model, batch):
    losses = cross_entropy(model(**batch).logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none")
    return (losses.sum(1) / (batch["labels"][:, 1:] != -100).sum(1)).mean()


@pytest.mark.parametrize("plugins", [[], ["amp"]], ids=["float32", "amp"])
@pytest.mark.parametrize(
    ("step", "words"),
    [
        (mean_of_rows, "goes by rows"),
        (lambda model, batch: Mean(model(**batch).loss, len(batch["labels"])), "count"),
        (lambda model, batch: model(**batch).loss / batch["attention_mask"].sum(), "fails on a packed"),
        (lambda model, batch: model(batch["input_ids"], labels=batch["labels"]), "must pass position_ids"),
        (lambda model, batch: model(**batch, use_cache=True), "no cache"),
    ],
)
def test_a_step_whose_numbers_would_change_is_refused_before_an_update(step, words, plugins):
    with pytest.raises(EngineError, match=f"{words}.*microbatch"):
        engine_for(model := model_of(), [BATCH], "pack", *plugins, step=step).train()
    assert_same_weights(model, model_of())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "head"),
    [("mamba", "CausalLM"), ("bloom", "CausalLM"), ("bert", "MaskedLM"), ("t5", "Seq2SeqLM")],
)
def test_a_model_that_attends_across_sequences_is_refused(family, head, dtype):
    with pytest.raises(EngineError, match="microbatch"):
        engine_for(model_of(family, head).to(dtype), [BATCH], "pack").evaluate([BATCH])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"labels": BATCH["input_ids"]}, "padding has labels"),
        ({"labels": torch.zeros(8)}, "labels of the same shape"),
        ({"attention_mask": BATCH["attention_mask"] * (torch.arange(40) != 1)}, "gaps"),
        ({"position_ids": torch.arange(1, 41)[None]}, "count from 0"),
    ],
)
def test_a_batch_that_cannot_be_packed_is_refused(change, words):
    with pytest.raises(EngineError, match=words):
        engine_for(model_of(), [BATCH | change], "pack").train()
