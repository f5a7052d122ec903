"""Where a batch is cut, and that nothing but padding is trimmed."""

import itertools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from hookloop import Engine, Mean, Recipe
from hookloop_microbatch import Microbatch
from hookloop_microbatch._plan import cheapest


@pytest.mark.parametrize("seed", range(20))
def test_no_partition_at_all_is_cheaper(seed):
    draw = random.Random(seed)
    lengths = np.array([draw.randint(1, 60) for _ in range(draw.randint(1, 6))])
    overhead, max_frames, max_seqs = (
        draw.choice([0, 10, 50]),
        draw.choice([math.inf, 50]),
        draw.choice([2, 9]),
    )

    def cost(pieces):
        sizes = [(len(rows), len(rows) * lengths[rows].max()) for rows in pieces]
        allowed = all(rows == 1 or (rows <= max_seqs and frames <= max_frames) for rows, frames in sizes)
        return sum(overhead + frames for _, frames in sizes) if allowed else math.inf

    labelings = itertools.product(*(range(row + 1) for row in range(len(lengths))))
    every = ([np.flatnonzero(np.array(labels) == each) for each in set(labels)] for labels in labelings)
    found = cheapest(lengths, overhead, max_frames, max_seqs)
    assert sorted(itertools.chain(*found)) == list(range(len(lengths)))
    assert cost(found) == min(map(cost, every))


def test_a_huge_batch_is_cut_at_its_few_long_sequences():
    pieces = cheapest(np.array([10] * 20_000 + [5000] * 3), 4096)
    assert [len(rows) for rows in pieces] == [3, 20_000]


def pieces_of(batch, model=nn.Linear, **options):
    pieces = []

    def step(model, batch):
        if model.training:
            pieces.append(batch)
        return Mean(model.weight.sum() * len(batch["row"]), len(batch["row"]))

    recipe = Recipe(model=model(1, 1), step=step, train_data=[batch | {"row": torch.arange(3)}])
    Engine(recipe, plugins=[Microbatch(overhead=0, **options)], device="cpu").train()
    return pieces


MASK = (torch.arange(30) < torch.tensor([[2], [30], [5]])).long()
IDS = torch.arange(1, 91).view(3, 30).where(MASK.bool(), 77)
FULL, TRIMMED = [30, 30, 30], [30, 5, 2]


@pytest.mark.parametrize(
    ("tensor", "widths"),
    [
        (IDS.where(MASK.bool(), -100), TRIMMED),
        (IDS.clone(), TRIMMED),
        (IDS.where(MASK.bool(), 255), TRIMMED),
        (MASK[..., None] * torch.ones(4), TRIMMED),
        (IDS.where(MASK.bool(), -100).roll(1, 0), FULL),
        (torch.randn(3, 30), FULL),
        (torch.ones(3, 30), FULL),
    ],
    ids=["labels", "a copy", "another padding", "features", "a translation", "a vector", "a constant"],
)
def test_a_tensor_as_wide_as_the_mask_is_trimmed_only_if_that_is_padding(tensor, widths):
    positions = torch.arange(30).expand(3, 30)
    pieces = pieces_of({"input_ids": IDS, "attention_mask": MASK, "position_ids": positions, "other": tensor})
    for key in "input_ids", "attention_mask", "position_ids":
        assert [piece[key].shape[1] for piece in pieces] == TRIMMED
    for piece, width in zip(pieces, widths, strict=True):
        assert torch.equal(piece["other"], tensor[piece["row"], :width]) and piece["other"].is_contiguous()


def test_padding_on_the_left_and_a_mask_of_another_axis_are_left_alone():
    (left,) = pieces_of({"input_ids": IDS.flip(1), "attention_mask": MASK.flip(1)})
    (whisper,) = pieces_of({"input_features": torch.randn(3, 8, 30), "attention_mask": MASK})
    assert left["attention_mask"].shape == whisper["attention_mask"].shape == (3, 30)


def test_a_mask_is_trimmed_with_inputs_that_have_lengths_of_their_own():
    batch = {"input_ids": IDS, "attention_mask": MASK}
    pieces = pieces_of(batch | {f"{key}_len": MASK.sum(1) for key in batch})
    assert [[piece[key].shape[1] for piece in pieces] for key in batch] == [TRIMMED, TRIMMED]


def test_lengths_do_not_trim_what_is_padded_on_the_left():
    (piece,) = pieces_of({"text": IDS.flip(1), "text_len": MASK.sum(1)})
    assert torch.equal(piece["text"], IDS.flip(1))


def test_too_little_padding_to_tell_leaves_tensors_of_one_width():
    mask = torch.arange(30) < torch.tensor([[28], [30], [27]])
    batch = {"text": mask.long(), "text_len": mask.sum(1), "targets": mask.long().where(mask, -1)}
    assert all(piece["text"].shape == piece["targets"].shape for piece in pieces_of(batch, max_seqs=1))


def test_a_classifiers_labels_keep_their_width():
    batch = {"input_ids": IDS, "attention_mask": MASK, "labels": torch.eye(30)[[1, 9, 0]]}
    pieces = pieces_of(batch, type("BertForSequenceClassification", (nn.Linear,), {}))
    assert [[piece[key].shape[1] for piece in pieces] for key in ("input_ids", "labels")] == [TRIMMED, FULL]


def test_lengths_of_another_axis_are_no_reason_to_trim():
    (piece,) = pieces_of({"mel": torch.randn(3, 80, 30), "mel_len": MASK.sum(1)})
    assert piece["mel"].shape == (3, 80, 30)


def test_each_key_goes_by_its_own_lengths_and_what_goes_by_sequence_is_cut_along():
    batch = {
        "audio": IDS * MASK,
        "audio_len": MASK.sum(1),
        "text": torch.tensor([[1, 0, 0], [1, 2, 0], [1, 2, 3]]),
        "text_len": torch.tensor([1, 2, 3]),
        "seq_tag": ["a", "b", "c"],
        "raw": [torch.ones(n) for n in (1, 2, 4)],
        "shared": torch.ones(7),
        "num_seqs": 9,
    }
    found = [
        (
            p["seq_tag"],
            p["audio"].shape[1],
            p["text"].tolist(),
            len(p["raw"][0]),
            len(p["shared"]),
            p["num_seqs"],
        )
        for p in pieces_of(batch)
    ]
    assert found == [
        (["b"], 30, [[1, 2]], 2, 7, 9),
        (["c"], 5, [[1, 2, 3]], 4, 7, 9),
        (["a"], 2, [[1]], 1, 7, 9),
    ]


@pytest.mark.parametrize("mask", [{}, {"attention_mask": MASK, "input_ids": IDS}], ids=["speech", "text"])
def test_an_encoder_decoders_labels_are_trimmed_by_their_own_lengths(mask):
    translator = type("Translator", (nn.Linear,), {"config": SimpleNamespace(is_encoder_decoder=True)})
    labels = IDS.where(torch.arange(30) < torch.tensor([[9], [4], [20]]), -100)
    pieces = pieces_of(mask | {"labels": labels, "decoder_input_ids": IDS}, translator)
    for key in "labels", "decoder_input_ids":
        assert {int(piece["row"]): piece[key].shape[1] for piece in pieces} == {0: 9, 1: 4, 2: 20}
