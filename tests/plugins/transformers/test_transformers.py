"""A Transformers model's own loss gives one large batch's update, which is also Trainer's."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.overrides import has_torch_function_unary

from hookloop import Engine, EngineError, Recipe
from hookloop.testing import check_plugin
from hookloop_compile import Compile
from hookloop_microbatch import Microbatch
from hookloop_transformers import Transformers
from pretrained import (
    assert_like_one_batch,
    assert_same_update,
    by_hand,
    engine_for,
    model_of,
    own_loss,
    sgd,
    split,
    text,
)

TEXT, OTHER = text(), text([7, 6, 2, 1], seed=1)["labels"]
NOISE = torch.randn(4, 48, generator=torch.Generator().manual_seed(0))
SPEECH = {"input_values": NOISE, "labels": OTHER}
KINDS = {
    "causal": ("llama", "CausalLM", {}, TEXT),
    "gpt2": ("gpt2", "CausalLM", {}, TEXT),
    "causal without a shift": ("bart", "CausalLM", {}, TEXT),
    "shift_labels": (
        "llama",
        "CausalLM",
        {},
        TEXT | {"shift_labels": text([2, 1, 3, 9, 12])["labels"][:4].clone()},
    ),
    "masked": ("bert", "MaskedLM", {}, TEXT),
    "t5": ("t5", "Seq2SeqLM", {}, TEXT | {"labels": OTHER}),
    "bart": ("bart", "Seq2SeqLM", {}, TEXT | {"labels": OTHER}),
    "tagger": ("bert", "TokenClassification", {"num_labels": 32}, TEXT),
    "classifier": ("bert", "SequenceClassification", {}, TEXT | {"labels": torch.tensor([0, 1, -100, 1])}),
    "regression": ("llama", "SequenceClassification", {"num_labels": 1}, TEXT | {"labels": NOISE[:, 0]}),
    "multi-label": ("bert", "SequenceClassification", {}, TEXT | {"labels": NOISE[:, :2].gt(0).float()}),
    "ctc": ("wav2vec2", "CTC", {"ctc_loss_reduction": "mean"}, SPEECH),
    "whisper": ("whisper", "SpeechSeq2Seq", {}, {"input_features": NOISE.view(4, 4, 12), "labels": OTHER}),
}


def make(kind, lora=False, **sizes):
    family, head, options, batch = KINDS[kind]
    model = model_of(family, head, **options, **sizes)
    if lora:
        config = peft.LoraConfig(r=2, target_modules="all-linear", fan_in_fan_out=family == "gpt2")
        model = peft.get_peft_model(model, config)
    return model, batch


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", KINDS)
def test_accumulation_gives_trainers_update_on_one_large_batch(kind, lora, tmp_path):
    model, batch = make(kind, lora)
    start, expected = copy.deepcopy(model), copy.deepcopy(model)
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    options = transformers.TrainingArguments(
        tmp_path, max_steps=1, max_grad_norm=0, lr_scheduler_type="constant", **quiet
    )
    trainer = transformers.Trainer(
        expected, options, lambda _: dict(batch), [0], optimizers=(sgd(expected), None)
    )
    trainer.model_accepts_loss_kwargs = False  # its own count guesses the shift from the class's name
    trainer.train()
    assert_like_one_batch(model, batch, split(batch, 1))
    assert_same_update(model, expected, start)


@pytest.mark.parametrize("kind", ["causal", "masked", "t5", "bart", "tagger", "regression", "ctc", "whisper"])
def test_microbatch_cuts_the_unchanged_step(kind):
    model, batch = make(kind)
    assert_like_one_batch(model, batch, [batch], Microbatch(overhead=0, max_seqs=3))


def test_a_summed_ctc_loss_is_the_total_of_its_examples():
    model = model_of("wav2vec2", "CTC", ctc_loss_reduction="sum")
    total = model(**SPEECH).loss.item()
    assert engine_for(model, [SPEECH]).evaluate(split(SPEECH, 1))["loss"] == pytest.approx(total / 4)


@pytest.mark.parametrize(
    "step",
    [
        lambda model, batch: model(**batch).loss.mean(),
        lambda model, batch: torch.mean(model(**batch)[0]),
        lambda model, batch: {"loss": model(**batch, return_dict=False)[0], "other": 1},
        lambda model, batch: model(batch["input_ids"], labels=batch["labels"]).loss,
    ],
)
def test_the_loss_keeps_its_count_however_it_is_returned(step):
    assert_like_one_batch(model_of(), TEXT, split(TEXT), step=step)


@pytest.mark.parametrize(
    "change",
    [lambda out: out.loss * 2, lambda out: out.loss.add_(1), lambda out: out.loss + out.logits.mean()],
)
def test_any_other_scalar_is_weighed_by_examples(change):
    model, data = model_of(), split(TEXT, 1)
    first, rest = (change(model(**batch)).item() for batch in data)
    engine = engine_for(model, data, step=lambda model, batch: change(model(**batch)))
    assert engine.evaluate(data)["loss"] == pytest.approx((first + 3 * rest) / 4)


def test_a_routers_loss_is_weighed_with_the_tokens():
    model, data = model_of("mixtral", output_router_logits=True), split(TEXT)
    first, rest = (model(**batch).loss.item() for batch in data)
    assert engine_for(model, data).evaluate(data)["loss"] == pytest.approx((3 * first + 19 * rest) / 22)


def test_a_subclass_with_class_weights_counts_those():
    class Weighted(transformers.BertForTokenClassification):
        def forward(self, labels, **inputs):
            logits = super().forward(**inputs).logits
            return {"loss": nn.CrossEntropyLoss(torch.arange(32.0))(logits.mT, labels)}

    config = model_of("bert", "TokenClassification", num_labels=32).config
    assert_like_one_batch(Weighted(config), TEXT, split(TEXT))


def test_a_batch_without_labels_is_left_out():
    empty = TEXT | {"labels": torch.full_like(TEXT["labels"], -100)}
    assert_like_one_batch(model_of(), TEXT, [empty, TEXT])


def test_num_items_in_batch_is_refused():
    engine = engine_for(model_of(), [TEXT], step=lambda model, batch: model(**batch, num_items_in_batch=9))
    with pytest.raises(EngineError, match="num_items_in_batch"):
        engine.train()


BESIDE = {
    "amp": (["amp"], 0.03),
    "bf16": (["bf16"], 0.1),
    "compile": ([Compile(backend="eager", fullgraph=True, dynamic=False)], 1e-4),
    "compile the step": ([Compile(backend="eager", target="step", dynamic=False)], 1e-4),
    "all": (["amp", "pack", "recompute", Microbatch(max_seqs=2)], 0.03),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("beside", "lora"),
    [("amp", False), ("bf16", False), ("compile", True), ("compile the step", False), ("all", True)],
)
def test_beside_other_plugins(beside, lora):
    plugins, tolerance = BESIDE[beside]
    model, batch = make("causal", lora, num_hidden_layers=1)
    if "compile" in beside:  # halves of one shape and no evaluation, so that it compiles once
        start, (_, reference) = copy.deepcopy(model), by_hand(model, batch := text([2, 12, 12, 9]))
        engine_for(model, split(batch), *plugins).train()
        assert_same_update(model, reference, start)
    else:
        assert_like_one_batch(model, batch, split(batch, 1), *plugins, tolerance=tolerance)


@pytest.mark.slow
def test_on_two_ranks_with_replicas_and_with_shards():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = Path(__file__).with_name("ranks_job.py")
    done = subprocess.run([*launch, job], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("agrees") == 2 * 7


def modes_in_training(model, watched, step=own_loss, *plugins):
    modes = []
    for module in watched:
        module.get_input_embeddings().register_forward_pre_hook(lambda each, _: modes.append(each.training))
    engine_for(model, [TEXT], *plugins, step=step).train()
    return modes


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "under no_grad"])
def test_the_student_is_put_in_train_mode_and_the_teacher_is_not(frozen):
    student, teacher = model_of().eval(), model_of().eval().requires_grad_(not frozen)

    def step(model, batch):
        with torch.no_grad():
            teacher(**batch)
        return student(**batch)

    both = nn.ModuleDict({"student": student, "teacher": teacher})
    assert modes_in_training(both, [teacher, student], step) == [False, True]


@pytest.mark.parametrize("train_mode", [True, False])
def test_a_model_under_prompt_tuning_is_put_in_train_mode_unless_that_is_turned_off(train_mode):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(base := model_of().eval(), config)
    assert modes_in_training(model, [base], own_loss, Transformers(train_mode=train_mode)) == [train_mode]


def test_the_cache_is_off_only_in_training_and_nothing_stays_on_the_model():
    model, cached = model_of(), []

    def step(model, batch):
        output = model(**batch)
        cached.append(len(output) > 2)
        assert model.generate(batch["input_ids"][2:3], max_new_tokens=2, min_new_tokens=2).shape == (1, 14)
        return output

    Engine(Recipe(model=model, step=step, train_data=[TEXT], eval_data=[TEXT])).train()
    assert cached == [False, True] and model.config.use_cache
    torch.save(model, io.BytesIO())


def test_the_backbone_runs_unwatched():
    model, watched = model_of(), []
    for module in model.model.norm, model.lm_head:
        module.register_forward_pre_hook(lambda _, given: watched.append(has_torch_function_unary(given[0])))
    engine_for(model, [TEXT]).train()
    assert watched == [False, True]


def test_without_the_plugin_the_loss_is_ordinary_code():
    model, data = model_of(), split(TEXT)
    losses = [by_hand(model, batch)[0] for batch in data]
    engine = engine_for(model, data, without=["transformers"])
    assert engine.evaluate(data)["loss"] == pytest.approx(sum(losses) / 2)


@pytest.mark.parametrize("name", ["transformers", "pack"])
def test_a_missing_library_names_the_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(EngineError, match=r"extra \[transformers\]"):
        engine_for(nn.Linear(1, 1), [TEXT], name)


@pytest.mark.slow
def test_the_plugins_conform():
    assert check_plugin("transformers", beside=["pack"]) == {}
