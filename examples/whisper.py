"""Fine-tuning Whisper with LoRA: picked by word error, stopped early, and shipped as an average.

    pip install transformers peft jiwer
    apt-get install asterisk-core-sounds-en-wav asterisk-core-sounds-en
    engine run examples/whisper.py --run-dir runs/whisper \\
        --set checkpoints.frozen=false --set checkpoints.keep_best=3
    engine eval runs/whisper --checkpoint best:3
    engine export runs/whisper --checkpoint best:3 --out whisper-prompts

The model is OpenAI's Whisper (MIT), downloaded on first use. The data is that of speech.py: Asterisk's
English telephone prompts, recorded by Allison Smith, under CC BY-SA 3.0.
"""

import zlib
from functools import partial
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from hookloop import Recipe
from hookloop.data import Batches
from hookloop_earlystop import EarlyStop
from speech import PATH, RATE, TRANSCRIPTS, Recordings, read_prompts

MODEL = "openai/whisper-tiny"


def collate(processor: Any, items: list[dict[str, Any]]) -> dict[str, Any]:
    audio = [2 * np.fft.irfft(np.fft.rfft(item["audio"]), 2 * len(item["audio"])) for item in items]  # 16 kHz
    said = [item["said"] for item in items]
    tokens = processor.tokenizer([f" {text}" for text in said], padding=True, return_tensors="pt")
    labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:]  # the model adds the first
    features = processor(audio, sampling_rate=2 * RATE, return_tensors="pt").input_features
    return {"features": features, "labels": labels, "said": said}


def step(model: Any, batch: dict[str, Any]) -> Any:
    return model(input_features=batch["features"], labels=batch["labels"]).loss


def recipe(transcripts: str = TRANSCRIPTS, path: str = PATH, seconds: int = 10, lr: float = 3e-3) -> Recipe:
    """Audio is padded to `seconds`. Whisper has 30; a shorter window is cheaper, and has to be learnt."""
    processor: Any = WhisperProcessor.from_pretrained(
        MODEL, language="en", task="transcribe", chunk_length=seconds
    )
    model: Any = WhisperForConditionalGeneration.from_pretrained(
        MODEL, max_source_positions=50 * seconds, ignore_mismatched_sizes=True
    )
    texts = {n: text for n, text in read_prompts(transcripts).items() if Path(path, f"{n}.wav").exists()}
    if not texts:
        raise FileNotFoundError(f"no recordings in {path}; the top of {__file__} says where to get them")
    recordings = Recordings(Path(path), texts)
    items = [recordings[n] | {"said": text.strip()} for n, text in enumerate(texts.values())]
    train = [item for item in items if zlib.crc32(item["seq_tag"].encode()) % 10]
    dev = [item for item in items if not zlib.crc32(item["seq_tag"].encode()) % 10]
    longest = {"audio": min(seconds, 10) * RATE}
    batches = partial(Batches, max_seqs=8, max_len=longest, collate=partial(collate, processor))

    def forward(model: Any, batch: dict[str, Any]) -> dict[str, list[str]]:
        tokens = model.generate(input_features=batch["features"], language="en", max_length=60)
        return {"text": processor.batch_decode(tokens, skip_special_tokens=True), "said": batch["said"]}

    def score(rows: list[dict[str, Any]]) -> dict[str, float]:
        said, heard = ([processor.tokenizer.normalize(row[key]) for row in rows] for key in ("said", "text"))
        return {"wer": jiwer.wer(said, heard)}

    def export(model: Any, folder: Path) -> None:
        model.merge_and_unload().save_pretrained(folder)
        processor.save_pretrained(folder)

    return Recipe(
        model=get_peft_model(model, LoraConfig(r=8, target_modules=r".*decoder.*\.(q|v)_proj")),
        step=step,
        forward=forward,
        score=score,
        export=export,
        optimizer=lambda model: torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr),
        train_data=batches(train, order="random"),
        eval_data=batches(dev, order="sorted"),
        epochs=10,
        eval_every=12,
        monitor="dev/wer",
        plugins=[EarlyStop(patience=2)],
    )
