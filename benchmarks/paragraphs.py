"""SmolLM2-135M on shuffled paragraphs of Python's documentation, in batches that are half padding.

Each contender trains in a fresh process, which gives both its time and its peak memory.
"""

import importlib.util
import random
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hookloop import Engine, Recipe

from ._compare import Different
from ._rounds import alternate, duration, in_a_new_process, ratio, show
from ._work import now
from .bf16_update import peak_bytes

Batch = dict[str, Tensor]
Train = Callable[[Any, list[Batch], torch.device], None]

MODEL, BATCH, LONGEST = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 128
# Of the distance that training moves the weights. AdamW blows rounding up where a gradient is nearly 0.
TOLERANCE = 0.02
BASELINE, LIMIT, TRL = "hand-written", "the limit: hand-written, no padding", "TRL's SFTTrainer"


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def hand_written(model: Any, batches: list[Batch], device: torch.device) -> None:
    optimizer = adamw(model)
    for batch in batches:
        optimizer.zero_grad()
        model(**{key: tensor.to(device) for key, tensor in batch.items()}).loss.backward()
        optimizer.step()


def without_padding(model: Any, batches: list[Batch], device: torch.device) -> None:
    """The same tokens, cut into rows of equal length wherever that falls. So its loss is another."""

    def joined(batch: Batch, key: str) -> Tensor:
        tokens = batch[key][batch["attention_mask"].bool()]
        return tokens[: len(tokens) // len(batch[key]) * len(batch[key])].view(len(batch[key]), -1)

    hand_written(model, [{key: joined(b, key) for key in ("input_ids", "labels")} for b in batches], device)


def ours(plugins: list[str], model: Any, batches: list[Batch], device: torch.device) -> None:
    recipe = Recipe(model=model, step=lambda model, b: model(**b), optimizer=adamw, train_data=batches)
    Engine(recipe, plugins=["progress", *plugins], device=device).train()


def trl(model: Any, batches: list[Batch], device: torch.device) -> None:
    """With its gradient checkpointing and mixed precision off, so that it does the same arithmetic."""
    names = ("datasets", "tokenizers", "transformers", "trl")
    datasets, tokenizers, transformers, library = map(importlib.import_module, names)
    loader: Any = torch.utils.data.DataLoader(batches, batch_size=None)  # type: ignore[arg-type]
    in_order = type("InOrder", (library.SFTTrainer,), {"get_train_dataloader": lambda self: loader})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}))  # the batches are made already
    with tempfile.TemporaryDirectory() as folder:
        options = library.SFTConfig(
            folder,
            num_train_epochs=1,
            max_grad_norm=0,
            lr_scheduler_type="constant",
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=device.type == "cpu",
            dataset_kwargs={"skip_prepare_dataset": True},
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        peer = in_order(
            model,
            options,
            train_dataset=datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]}),
            processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
            optimizers=(adamw(model), None),
        )
        peer.remove_callback(transformers.PrinterCallback)
        peer.train()


CONTENDERS: dict[str, Train] = {
    BASELINE: hand_written,
    TRL: trl,
    LIMIT: without_padding,
    "pack": partial(ours, ["pack"]),
    "microbatch": partial(ours, ["microbatch"]),
    "pack and recompute": partial(ours, ["pack", "recompute"]),
}


def pad(rows: list[list[int]]) -> Batch:
    """A paragraph's first third stands for a prompt, and has no labels."""
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    columns, lengths = torch.arange(ids.shape[1]), torch.tensor([[len(row)] for row in rows])
    labels = ids.masked_fill((columns <= lengths // 3) | (columns >= lengths), -100)
    return {"input_ids": ids, "attention_mask": (columns < lengths).long(), "labels": labels}


def load(offline: bool, device: torch.device, steps: int) -> tuple[Any, list[Batch]]:
    """Offline, a Llama with random weights (on an accelerator, of SmolLM2's size), and bytes for tokens."""
    transformers = importlib.import_module("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    texts = sorted({" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")})
    texts = random.Random(0).choices([text for text in texts if len(text) > 80], k=steps * BATCH)
    if offline:
        torch.manual_seed(0)
        width, layers, words = (36, 4, 256) if device.type == "cpu" else (576, 30, 49152)
        sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "num_attention_heads": 9}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=words)
        model, rows = transformers.LlamaForCausalLM(config), [list(text.encode()[::4]) for text in texts]
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).float()
        rows = transformers.AutoTokenizer.from_pretrained(MODEL)(texts)["input_ids"]
    model.config.use_cache = False
    rows = [row[:LONGEST] for row in rows]
    return model.train().to(device), [pad(rows[n : n + BATCH]) for n in range(0, len(rows), BATCH)]


@dataclass
class Result:
    seconds: float
    check: float
    """The seconds from the model's first call to its first call with gradients."""
    peak: int
    """Bytes beyond the weights and AdamW's two moments."""
    padding: float
    moved: NDArray[np.float32]
    """What training has added to a sample of the weights."""


def measure(name: str, device: torch.device, steps: int, offline: bool) -> Result:
    """Time runs from the model's first call, so imports and a trainer's construction do not count."""
    model, batches = load(offline, device, steps)
    size = sum(parameter.nbytes for parameter in model.parameters())
    before = _sample(model)
    with torch.no_grad():  # the first call loads kernels
        model(batches[0]["input_ids"][:1, :8].to(device))
    times: dict[str, float] = {}
    computed: list[int] = []

    def watch(module: nn.Module, inputs: tuple[Tensor]) -> None:
        if "trained" not in times:
            times.setdefault("called", now(device))
        if torch.is_grad_enabled():
            computed.append(inputs[0].numel())
            if "trained" not in times:
                times["trained"] = now(device)

    def work() -> None:
        CONTENDERS[name](model, batches, device)
        times["done"] = now(device)

    model.get_input_embeddings().register_forward_pre_hook(watch)
    if device.type == "cpu":
        peak = peak_bytes(work, device) - 2 * size
    else:
        work()
        peak = torch.get_device_module(device).max_memory_allocated(device) - 3 * size
    padding = max(0, 1 - sum(int(batch["attention_mask"].sum()) for batch in batches) / sum(computed))
    seconds, check = (times[key] - times["called"] for key in ("done", "trained"))
    return Result(seconds, check, peak, padding, _sample(model) - before)


def _sample(model: nn.Module) -> NDArray[np.float32]:
    return torch.cat([parameter.detach().flatten()[::97].cpu() for parameter in model.parameters()]).numpy()


def _verdict(name: str, found: Result, expected: Result) -> str:
    if name in (BASELINE, LIMIT):
        return ""
    off = float(np.linalg.norm(found.moved - expected.moved) / np.linalg.norm(expected.moved))
    if not off <= TOLERANCE:
        raise Different(f"{name} ends with other weights: they are off by {off:.2g} of what they moved")
    return f"within {off:.0e}" if off else "bit for bit"


def main(device: torch.device, rounds: int = 1, steps: int | None = None, offline: bool = False) -> None:
    steps = steps or (2 if device.type == "cpu" else 100)
    names = [name for name in CONTENDERS if name != TRL or (not offline and importlib.util.find_spec("trl"))]
    run = partial(measure, device=device, steps=steps, offline=offline)
    # A tiny model on a CPU only shows that this runs, which is not worth a process for each contender.
    launch = run if offline and device.type == "cpu" else partial(in_a_new_process, run)
    results = alternate({name: partial(launch, name) for name in names}, rounds)
    times = {name: [result.seconds for result in each] for name, each in results.items()}
    references, rows = [name for name in (BASELINE, LIMIT, TRL) if name in names], []
    for name, (first, *_) in results.items():
        check = statistics.median(each.check * steps / (each.seconds - each.check) for each in results[name])
        rows.append(
            [
                name,
                f"{first.padding:.0%}",
                duration(times[name]),
                *(ratio(times[name], times[other]) for other in references),
                f"{first.peak / 2**20:,.0f} MiB ({first.peak / results[BASELINE][0].peak:.2f})",
                "" if name in references else f"{check:.2f}",
                _verdict(name, first, results[BASELINE][0]),
            ]
        )
    over = ["over hand-written", "over the limit", "over TRL"][: len(references)]
    header = ["", "padding", "time", *over, "peak memory", "check, in updates", "weights"]
    show(f"{steps} shuffled batches of {BATCH} paragraphs; rounds: {rounds}", header, rows)


if __name__ == "__main__":  # for `make check-gpu`, which downloads nothing
    import sys

    if not importlib.util.find_spec("transformers"):
        print("transformers is not installed")
        sys.exit(77)
    main(torch.device(sys.argv[1]), rounds=1, steps=2 if sys.argv[1] == "cpu" else 30, offline=True)
