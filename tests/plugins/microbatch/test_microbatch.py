"""Training on pieces gives the whole batch's update, and running out of memory gives the same."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from hookloop import EngineError, Mean, hookimpl
from hookloop.data import Batches
from hookloop_amp import Amp
from hookloop_compile import Compile
from hookloop_gradclip import GradClip
from hookloop_microbatch import Microbatch
from kit import Interrupt, assert_same_weights
from padded import ITEMS, Language, batch_of, predict, train


def assert_alike(found, expected, tolerance=1e-5):
    states = [engine.run.model.cpu().state_dict() for engine in (found, expected)]
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance)
    assert found.history == [pytest.approx(epoch, rel=tolerance) for epoch in expected.history]
    counters = [
        (each.run.updates, each.run.skipped, each.run.global_train_step) for each in (found, expected)
    ]
    assert counters[0] == counters[1]


def frames(engine):
    return sum(rows * width for rows, width in engine.run.model.shapes)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_pieces_give_the_whole_batchs_update_and_means_for_a_third_of_its_frames(accumulate):
    fields = {"accumulate": accumulate, "eval_data": Batches(ITEMS, max_seqs=12)}
    cut, whole = train(Language(), "microbatch", **fields), train(Language(), **fields)
    assert_alike(cut, whole)
    assert cut.events.values("loss") == pytest.approx(whole.events.values("loss"))
    assert frames(cut) < frames(whole) / 3


PLUGINS = {
    "scaler": (lambda: [Amp(dtype="float32", scaler=True), GradClip(noise=0.01, norm=0.1), "progress"], 1e-5),
    "amp": (lambda: ["amp"], 2e-2),
    "bf16": (lambda: ["bf16"], 2e-2),
    "compile": (lambda: [Compile(backend="eager")], 1e-5),
}


@pytest.mark.parametrize("kind", ["scaler", "amp", "bf16", pytest.param("compile", marks=pytest.mark.slow)])
def test_with_other_plugins(kind):
    plugins, tolerance = PLUGINS[kind]
    assert_alike(train(Language(), "microbatch", *plugins()), train(Language(), *plugins()), tolerance)


def test_on_an_accelerator_lengths_are_read_on_the_host(sim):
    counts = []
    for plugins in [], [Microbatch(overhead=128, check=False)]:
        for epochs in 1, 2:
            before = sim.reads
            engine = train(Language(), *plugins, device="sim", epochs=epochs)
            counts.append(sim.reads - before)
    assert counts[3] - counts[2] == counts[1] - counts[0]
    assert len(engine.run.model.shapes) > 6


def test_on_an_accelerator_what_a_plugin_has_changed_is_read_anew(accelerator):
    class Reverse:
        name = "reverse"

        @hookimpl
        def pre_step(self, step):
            step.batch["text"] = step.batch["text"].flip(0)
            step.batch["text_len"].copy_(step.batch["text_len"].flip(0))

    cut = train(Language(), Reverse(), Microbatch(overhead=128), device=accelerator)
    assert_alike(cut, train(Language()), 1e-3)


def two_turns(model, batch):
    yield "head", predict(model, batch)
    yield "embedding", predict(model, batch)


BY_TURNS = {
    "step": two_turns,
    "optimizer": lambda model: {
        n: torch.optim.SGD(getattr(model, n).parameters(), 0.5) for n in ("head", "embedding")
    },
}


@pytest.mark.parametrize("room", [10_000, 400])
def test_with_turns(room):
    fields = {**BY_TURNS, "accumulate": 2, "eval_data": Batches(ITEMS, max_seqs=12)}
    assert_alike(train(Language(room), "microbatch", **fields), train(Language(), **fields))


def test_out_of_memory_after_an_applied_turn_names_the_option():
    def step(model, batch):
        yield "head", predict(model, batch)
        model.room = 400 if model.training else model.room
        yield "embedding", predict(model, batch)

    with pytest.raises(EngineError, match=r"after a turn .* set microbatch\.max_frames"):
        train(Language(), "microbatch", **BY_TURNS | {"step": step})


@pytest.mark.parametrize("on_nonfinite", ["skip", "ignore"])
@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_out_of_memory_leaves_no_trace_in_gradients_buffers_streams_or_the_scaler(
    fails_in, on_nonfinite, caplog
):
    short = [item for item in ITEMS if len(item["text"]) < 40]

    def run(room, max_frames):
        plugins = Amp(dtype="float32", scaler=True, growth_interval=1), Microbatch(max_frames=max_frames)
        data = [*Batches(short, max_seqs=9), *Batches(ITEMS * 3, max_seqs=12)]
        fields = {"train_data": data, "accumulate": 2, "on_nonfinite": on_nonfinite}
        return train(Language(room, fails_in, dropout=0.3), *plugins, **fields)

    recovered, foreseen = run(400, None), run(400, 300)
    assert_same_weights(recovered.run.model, foreseen.run.model)
    assert recovered.events.values("loss_scale") == foreseen.events.values("loss_scale")
    assert ["out of memory in epoch 1, step 1" in message for message in caplog.messages] == [True]


def test_the_limit_is_saved_and_a_resume_is_exact(tmp_path, caplog):
    whole = train(Language(400, dropout=0.3), "microbatch")
    train(Language(400, dropout=0.3), "microbatch", Interrupt(1), run_dir=tmp_path)
    caplog.clear()
    assert_same_weights(
        train(Language(400, dropout=0.3), "microbatch", run_dir=tmp_path).run.model, whole.run.model
    )
    assert "out of memory" not in caplog.text


def test_a_sequence_that_does_not_fit_alone_is_an_error():
    with pytest.raises(EngineError, match=r"cannot cut further than 1 sequence .*300"):
        train(Language(100), "microbatch")


def test_a_batch_without_lengths_is_still_cut_when_memory_runs_out(caplog):
    data = [(batch["text"],) for batch in Batches(ITEMS * 2, max_seqs=12)]
    fields = {"train_data": data, "step": lambda model, batch: predict(model, {"text": batch[0]})}
    assert_alike(train(Language(1000), "microbatch", **fields), train(Language(), **fields))
    assert "nothing is trimmed" in caplog.text


@pytest.mark.parametrize(("options", "most"), [({"max_frames": 310}, (10, 310)), ({"max_seqs": 2}, (2, 600))])
def test_the_options_bound_each_piece(options, most):
    shapes = train(Language(), Microbatch(**options)).run.model.shapes
    assert (
        max(rows for rows, _ in shapes) <= most[0] and max(rows * width for rows, width in shapes) <= most[1]
    )


def test_a_batch_with_little_padding_is_left_whole_bit_for_bit():
    data = Batches([{"text": torch.arange(1, 20).repeat(9)[: 160 + n]} for n in range(8)], max_seqs=4)
    runs = [train(Language(dropout=0.3), *plugins, train_data=data) for plugins in ([], ["microbatch"])]
    assert_same_weights(*(engine.run.model for engine in runs))


@pytest.mark.parametrize(("room", "max_seqs"), [(10_000, 12), (10_000, 2), (400, 2)])
def test_a_step_may_change_its_batch(room, max_seqs, caplog):
    def step(model, batch):
        return predict(model, {"text": batch.pop("text").floor_divide_(2)})

    def run(room, *plugins):
        data = {name: Batches(ITEMS, max_seqs=max_seqs) for name in ("train_data", "eval_data")}
        return train(Language(room), *plugins, step=step, **data)

    assert_alike(run(room, Microbatch(overhead=128 if max_seqs > 2 else 10_000)), run(10_000))
    assert "unchecked" not in caplog.text


def test_without_the_plugin_evaluation_halves_a_batch_that_the_step_has_popped_from():
    def step(model, batch):
        return predict(model, {"text": batch.pop("text")})

    data = {"train_data": [batch_of(ITEMS[1:5])], "eval_data": Batches(ITEMS, max_seqs=12)}
    assert_alike(train(Language(400), step=step, **data), train(Language(), **data))


def test_a_step_that_needs_gradients_goes_unchecked(caplog):
    def step(model, batch):
        result = predict(model, batch)
        torch.autograd.grad(result["loss"].total, model.head.bias, retain_graph=True)
        return result

    assert_alike(train(Language(), "microbatch", step=step), train(Language()))
    assert "unchecked" in caplog.text


def test_seeded_noise_is_not_taken_for_a_coupling(caplog):
    def step(model, batch):
        keep = torch.rand(batch["text"].shape, generator=torch.Generator().manual_seed(0)) < 0.8
        return predict(model, {"text": batch["text"] * keep})

    assert train(Language(), "microbatch", step=step).run.updates == 3
    assert "random numbers" in caplog.text


@pytest.mark.parametrize("key", ["loss", "margin"])
def test_a_total_that_is_nothing_but_rounding_is_no_cause_for_refusal(key):
    """As at the start of distillation or of preference tuning, where the model equals its reference."""

    def step(model, batch):
        result = predict(model, batch)
        total, count = result["loss"].total, result["loss"].count
        reference = sum(predict(model, {"text": row[None]})["loss"].total.double() for row in batch["text"])
        return result | {key: Mean(total - reference.detach(), count)}

    assert train(Language(), "microbatch", step=step).run.updates == 3


def test_the_check_leaves_buffers_as_they_were_that_change_in_eval_mode_too():
    def step(model, batch):
        model.tokens += len(batch["text"])
        return predict(model, batch)

    assert_alike(train(Language(), "microbatch", step=step), train(Language(), step=step))


def test_a_library_that_cannot_allocate_is_out_of_memory():
    def step(model, batch):
        if batch["text"].numel() > 400:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        return predict(model, batch)

    assert_alike(train(Language(), "microbatch", step=step), train(Language()))


def bare(model, batch):
    loss = predict(model, batch)["loss"]
    return loss.total / loss.count


def bare_in_training(model, batch):
    return bare(model, batch) if model.training else predict(model, batch)


def contrastive(model, batch):
    first = model(batch["text"])[:, 0]
    return Mean(cross_entropy(first @ first.T, torch.arange(len(first)), reduction="sum"), len(first))


def pooling_padding(model, batch):
    return Mean(model(batch["text"]).mean(1).square().sum(), len(batch["text"]))


def by_frame(model, batch):
    return Mean(
        (model(batch["text"]).sum(-1) * batch["weights"] * (batch["text"] != 0)).sum() / 1e3,
        len(batch["text"]),
    )


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (bare, r"Mean\(loss \* count, count\)"),
        (bare_in_training, "Mean"),
        (contrastive, "couples its sequences"),
        (pooling_padding, "reads the padding"),
        (by_frame, r"If \['weights'\] have an entry for each frame, name them in microbatch.trim"),
    ],
)
def test_a_step_whose_pieces_would_not_add_up_is_refused_before_an_update(step, message):
    data = [batch | {"weights": torch.rand(batch["text"].shape)} for batch in Batches(ITEMS, max_seqs=12)]
    model = Language()
    with pytest.raises(EngineError, match=message):
        train(model, "microbatch", step=step, train_data=data)
    assert torch.equal(model.head.weight, Language().head.weight)


def test_a_tensor_that_goes_by_frame_can_be_named():
    data = [batch | {"weights": torch.rand(batch["text"].shape)} for batch in Batches(ITEMS, max_seqs=12)]
    fields = {"step": by_frame, "train_data": data}
    assert_alike(train(Language(), Microbatch(trim=["weights"]), **fields), train(Language(), **fields))


def test_the_check_takes_as_many_sequences_as_fit():
    with pytest.raises(EngineError, match="couples its sequences"):
        train(Language(room=700), "microbatch", step=contrastive)


def test_a_step_that_draws_random_numbers_goes_unchecked_and_bare_metrics_are_weighed_by_rows(caplog):
    def step(model, batch):
        loss = predict(model, batch)["loss"]
        return {"loss": Mean(loss.total * torch.rand(()), loss.count), "rows": len(batch["text"])}

    (epoch,) = train(model := Language(), "microbatch", step=step).history
    assert caplog.text.count("random numbers") == 1
    assert epoch["train/rows"] == pytest.approx(sum(rows**2 for rows, _ in model.shapes) / 36)


@pytest.mark.parametrize(
    ("room", "options", "training", "pieces"),
    [(10_000, {}, True, 1), (10_000, {}, False, 3), (10_000, {"max_seqs": 6}, True, 2), (2000, {}, True, 2)],
)
def test_beside_batch_norm_in_train_mode_a_batch_is_cut_only_to_fit(room, options, training, pieces, caplog):
    (model := Language(room, fails_in="forward")).norm = nn.BatchNorm1d(1).train(training)
    train(model, Microbatch(**options), train_data=[batch_of(ITEMS)])
    assert sum(rows * width <= room for rows, width in model.shapes) == pieces
    assert ("BatchNorm 'norm'" in caplog.text) == (pieces == 2)


def test_the_check_runs_on_less_than_half_of_a_batchs_frames():
    checked = []

    def step(model, batch):
        checked.append(batch["text"].numel() * (not model.training))
        return predict(model, batch)

    train(Language(), "microbatch", step=step)
    assert 0 < sum(checked) < 0.4 * 12 * 300


def test_a_step_that_needs_all_its_rows_is_refused():
    def step(model, batch):
        return predict(model, {"text": batch["text"][torch.arange(12)]})

    with pytest.raises(EngineError, match="fails on a few of the batch's rows"):
        train(Language(), "microbatch", step=step)


@pytest.mark.parametrize("options", [{"max_frames": 0}, {"max_seqs": 1.5}, {"overhead": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Microbatch(**options)
