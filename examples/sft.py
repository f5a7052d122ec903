"""Instruction tuning of a chat model with LoRA, on packed batches whose prompts are masked.

    pip install transformers peft
    python examples/sft.py                  # prints the held-out loss before and after, and an answer
    engine run examples/sft.py --run-dir runs/sft --set path=chats.jsonl
    engine export runs/sft --out tuned      # a folder for from_pretrained

Each line of the file is {"messages": [{"role": "user", "content": ...}, {"role": "assistant", ...}]}.
Without one, the model learns to describe functions as the docstrings of Python's library do (PSF licence).
The model is Hugging Face's SmolLM2 (Apache 2.0), downloaded on first use.
"""

import importlib
import inspect
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, pipeline, set_seed

from hookloop import Engine, Recipe, WarmupCosine, adamw
from hookloop_gradclip import GradClip

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def file_chats(path: str) -> Iterator[Any]:
    for number, line in enumerate(Path(path).read_text("utf-8-sig").split("\n"), 1):
        try:
            if line.strip():
                yield json.loads(line)["messages"]
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(f'line {number} of {path} is not a JSON object with "messages"') from error


def docstring_chats() -> Iterator[Any]:
    for module in "ast", "base64", "inspect", "locale", "pkgutil", "shutil", "statistics", "tempfile":
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isfunction):
            if function.__module__ == module and name[0] != "_" and (text := inspect.getdoc(function)):
                question, answer = f"What does {module}.{name} do?", " ".join(text.split("\n\n")[0].split())
                yield [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def encode(tokenizer: Any, chat: Any, max_length: int) -> dict[str, list[int]]:
    """The conversation's tokens, with labels only for what the assistant says."""
    roles = {message["role"] for message in chat}
    if roles - {"system", "tool"} != {"user", "assistant"}:  # or the answers would get no labels
        raise ValueError(f"a conversation needs the roles user and assistant, but one has {roles}")
    tokens = partial(tokenizer.apply_chat_template, return_dict=False)
    ids = tokens(chat)
    labels = [-100] * len(ids)
    for turn in (n for n, message in enumerate(chat) if n and message["role"] == "assistant"):
        start, so_far = len(tokens(chat[:turn], add_generation_prompt=True)), tokens(chat[: turn + 1])
        if so_far != ids[: len(so_far)]:
            raise ValueError("this chat template rewrites earlier turns; give each answer a line of its own")
        labels[start : len(so_far)] = so_far[start:]
    return {"input_ids": ids[:max_length], "labels": labels[:max_length]}


def recipe(path: str = "", pretrained: str = MODEL, lr: float = 1e-3, max_length: int = 1024) -> Recipe:
    set_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(pretrained)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    items = [
        encode(tokenizer, chat, max_length) for chat in (file_chats(path) if path else docstring_chats())
    ]
    loader: Any = partial(DataLoader, batch_size=8, collate_fn=DataCollatorForSeq2Seq(tokenizer))
    model: Any = AutoModelForCausalLM.from_pretrained(pretrained)
    model.float()  # it comes in bfloat16, which is slow on most CPUs; on a GPU, add --plugin amp

    def export(model: Any, folder: Path) -> None:
        model.merge_and_unload().save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    return Recipe(
        model=get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")),
        step=lambda model, batch: model(**batch),
        train_data=loader([item for n, item in enumerate(items) if n % 10], shuffle=True),
        eval_data=loader(items[::10]),
        optimizer=adamw(lr),
        schedule=WarmupCosine(warmup=0.1),
        export=export,
        plugins=["pack", "progress", GradClip(norm=1.0)],
    )


if __name__ == "__main__":
    tuning: Any = recipe()
    engine = Engine(tuning)
    print(f"held-out loss before: {engine.evaluate(tuning.eval_data)['loss']:.2f}")
    print(f"held-out loss after: {engine.train()[-1]['dev/loss']:.2f}")
    tuning.export(tuning.model, Path("tuned"))
    chat: Any = pipeline("text-generation", "tuned", max_new_tokens=40, do_sample=False)
    print(chat([{"role": "user", "content": "What does textwrap.dedent do?"}])[0]["generated_text"][-1])
