"""A GAN: log-mel frames through a bottleneck, with a reconstruction loss and a critic, trained in turns.

    apt-get install asterisk-core-sounds-en-wav asterisk-core-sounds-en
    engine run examples/gan.py --run-dir runs/gan [--set adversarial=0]

The data is that of speech.py, which says where to get it: Asterisk's English telephone prompts, recorded by
Allison Smith, under CC BY-SA 3.0.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import speech
from hookloop import Mean, PiecewiseLinear, Recipe, Run
from hookloop_gradclip import GradClip
from speech import MELS, PATH, TRANSCRIPTS

FRAMES, CODE, WIDTH = 32, 4, 64


def segments(recordings: speech.Recordings) -> Any:
    """(segment, mel, frame): the recordings end to end, in equal lengths, so that nothing is padded."""
    audio = torch.cat([torch.from_numpy(recordings[index]["audio"]) for index in range(len(recordings))])
    frames = speech.log_mel(audio, torch.hann_window(speech.WINDOW), speech.mel_filters())
    return frames.unfold(0, FRAMES, FRAMES).contiguous()


def layers(inputs: int, outputs: int, *middle: nn.Module) -> nn.Sequential:
    ends = nn.Conv1d(inputs, WIDTH, 3, padding=1), nn.Conv1d(WIDTH, outputs, 3, padding=1)
    return nn.Sequential(ends[0], nn.LeakyReLU(0.2), *middle, nn.LeakyReLU(0.2), ends[1])


def networks() -> nn.ModuleDict:
    """The generator keeps `CODE` numbers of every two frames. The critic scores each pair of frames."""
    encoder = layers(MELS, CODE, nn.Conv1d(WIDTH, WIDTH, 4, stride=2, padding=1))
    decoder = layers(CODE, MELS, nn.ConvTranspose1d(WIDTH, WIDTH, 4, stride=2, padding=1))
    critic = layers(MELS, 1, nn.Conv1d(WIDTH, WIDTH, 4, stride=2, padding=1))
    return nn.ModuleDict({"g": nn.Sequential(encoder, decoder), "d": critic})


def summed(losses: Tensor) -> Mean:
    """With the count of segments, so that the short last batch weighs what it holds."""
    return Mean(losses.float().mean((1, 2)).sum(), len(losses))


def roughness(frames: Tensor) -> Tensor:
    """How much neighbouring bands differ. A reconstruction loss alone smooths that away."""
    return frames.detach().float().diff(dim=1).abs().sum()


def step(model: Any, real: Tensor, run: Run, adversarial: float) -> Iterator[tuple[str, Any]]:
    fake = model.g(real)
    yield "d", summed((model.d(real) - 1).square() + model.d(fake.detach()).square())

    error = summed((fake - real).abs())
    fooling = summed((model.d(fake) - 1).square())  # the critic has been updated by now
    weight = adversarial if run.epoch > 2 else 0.0  # first the generator learns the outline
    loss = Mean(error.total + weight * fooling.total, error.count)
    yield "g", {"loss": loss, "error": error, "detail": Mean(roughness(fake), roughness(real))}


def recipe(
    path: str = PATH,
    transcripts: str = TRANSCRIPTS,
    epochs: int = 20,
    lr: float = 0.002,
    adversarial: float = 0.2,
) -> Recipe:
    train, dev = map(segments, speech.recordings(path, transcripts))
    return Recipe(
        model=networks(),
        step=partial(step, adversarial=adversarial),
        train_data=DataLoader(train, 16, shuffle=True),
        eval_data=DataLoader(dev, 128),
        epochs=epochs,
        optimizer=lambda model: {
            name: torch.optim.AdamW(model[name].parameters(), lr, (0.8, 0.99), fused=True) for name in "dg"
        },
        schedule=PiecewiseLinear({0: 1.0, epochs / 2: 1.0, epochs: 0.02}),
        monitor="dev/g/error",
        plugins=["progress", GradClip(norm=5.0)],
    )
