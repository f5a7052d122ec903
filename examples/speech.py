"""Speech recognition from raw audio: stft, log-mel and CTC, all inside the model.

    apt-get install asterisk-core-sounds-en-wav asterisk-core-sounds-en
    engine run examples/speech.py --run-dir runs/speech [--set path=FOLDER --set transcripts=FILE]
    engine forward runs/speech --out heard.jsonl

The data is Asterisk's English telephone prompts, recorded by Allison Smith, under CC BY-SA 3.0. Without
Debian's packages, take asterisk-core-sounds-en-wav from https://downloads.asterisk.org/pub/telephony/sounds/.
It is 25 minutes of one voice: enough to see every part work, and far too little for a good recogniser.
"""

import gzip
import re
import wave
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ctc
from hookloop import Mean, Recipe
from hookloop.data import Batches

PATH = "/usr/share/asterisk/sounds/en_US_f_Allison"
TRANSCRIPTS = "/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz"
ALPHABET = "_ 'abcdefghijklmnopqrstuvwxyz"  # the first is CTC's blank
RATE, WINDOW, HOP, MELS = 8000, 256, 80, 40


def read_prompts(transcripts: str) -> dict[str, str]:
    """The text of each recording by its name, without tones, silences and digits."""
    raw = Path(transcripts).read_bytes()
    text = (gzip.decompress(raw) if transcripts.endswith(".gz") else raw).decode("utf-8-sig")
    return dict(re.findall(r"^([\w/-]+): +([^\d\[(<\n]+)$", text, re.MULTILINE))


class Recordings:
    """Reads a file only when its item is asked for."""

    def __init__(self, folder: Path, prompts: dict[str, str]) -> None:
        self.folder, self.prompts = folder, list(prompts.items())

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        name, text = self.prompts[index]
        with self.open(name) as file:
            audio = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768
        words = " ".join(re.findall(r"[a-z']+", text.lower()))
        return {"audio": audio, "text": [ALPHABET.index(letter) for letter in words], "seq_tag": name}

    def open(self, name: str) -> wave.Wave_read:
        return wave.open(str(self.folder / f"{name}.wav"), "rb")

    def batches(self, order: str, workers: int) -> Batches:
        lengths = []  # from the files' headers, so that ordering reads no audio
        for name, _ in self.prompts:
            with self.open(name) as file:
                if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
                    raise ValueError(f"{name}.wav must be mono, with 16 bits at {RATE} Hz")
                lengths.append(file.getnframes())
        limits: dict[str, Any] = {"max_frames": {"audio": 20 * RATE}, "max_len": {"audio": 10 * RATE}}
        return Batches(self, lengths=lengths, order=order, workers=workers, **limits)


def mel_filters() -> Tensor:
    """(frequency, mel): triangles that are evenly spaced on the mel scale."""
    mel = torch.log1p(torch.linspace(0, RATE / 2, WINDOW // 2 + 1) / 700)
    return (1 - (mel[:, None] / mel[-1] * (MELS + 1) - torch.arange(1, MELS + 1)).abs()).clamp(min=0)


def log_mel(audio: Tensor, window: Tensor, filters: Tensor) -> Tensor:
    """(..., frame, mel), scaled to about unit range."""
    spectrum = torch.stft(audio, WINDOW, HOP, window=window, pad_mode="constant", return_complex=True)
    return (torch.log(spectrum.abs().square().mT @ filters + 1e-4) + 4) / 4


class Model(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(WINDOW))
        self.filters = nn.Buffer(mel_filters())
        self.halve = nn.Conv1d(MELS, width, 5, stride=2, padding=2)
        self.body = ctc.Convolutions(width, kernel=5, dropout=0.1)
        self.output = nn.Linear(width, len(ALPHABET))

    def forward(self, audio: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        features = log_mel(audio, self.window, self.filters)
        frames = samples // HOP + 1
        features = features * ctc.within(frames, features.shape[1])[..., None]
        lengths = (frames + 1) // 2
        return self.output(self.body(self.halve(features.mT).mT, lengths)), lengths


def step(model: nn.Module, batch: dict[str, Any]) -> dict[str, Mean]:
    logits, lengths = model(batch["audio"], batch["audio_len"])
    return ctc.scores(logits, lengths, batch["text"], batch["text_len"], error=not model.training)


def forward(model: nn.Module, batch: dict[str, Any]) -> dict[str, Tensor]:
    """What was heard, as character codes. `text_len` tells the engine where each row ends."""
    labels, lengths = ctc.decode(*model(batch["audio"], batch["audio_len"]))
    return {"text": labels.new_tensor(list(ALPHABET.encode()))[labels], "text_len": lengths}


def recordings(path: str, transcripts: str) -> tuple[Recordings, Recordings]:
    """Those to train on, and a tenth held out."""
    folder = Path(path)
    recorded = {file.relative_to(folder).with_suffix("").as_posix() for file in folder.rglob("*.wav")}
    if not recorded:
        raise FileNotFoundError(f"no .wav files in {folder}; the top of {__file__} says where to get them")
    train: dict[str, str] = {}
    dev: dict[str, str] = {}
    for name, text in read_prompts(transcripts).items():
        if name in recorded:
            (train if zlib.crc32(name.encode()) % 10 else dev)[name] = text
    return Recordings(folder, train), Recordings(folder, dev)


def recipe(
    path: str = PATH, transcripts: str = TRANSCRIPTS, epochs: int = 30, lr: float = 0.003, workers: int = 0
) -> Recipe:
    train, dev = recordings(path, transcripts)
    data = train.batches("laplace", workers), dev.batches("sorted", 0)
    return ctc.make_recipe(Model(), step, forward, *data, epochs, lr)
