"""The plugins recompute and pack on a causal language model: their memory, their time and their weights.

The machine may lack Transformers, so the model is plain torch, and a stand-in for that library calls it a
`PreTrainedModel`. Like those, it keeps a packed row's sequences apart by their `position_ids`.
"""

import sys
from importlib import machinery, util
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookloop import Engine, Mean, Recipe

from .._rounds import duration, ratio, show
from .._work import Stopwatch
from ..bf16_update import peak_bytes
from ..paragraphs import pad

SYMBOLS, TOLERANCE = 256, 0.01
SIDES = {"plain": [], "recompute": ["recompute"], "pack": ["pack"], "both": ["pack", "recompute"]}


class Size(NamedTuple):
    width: int
    layers: int
    rows: int
    longest: int
    steps: int


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mix = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, hidden: Tensor, mask: Tensor) -> Any:
        query, key, value = self.heads(self.norm(hidden)).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        return hidden + self.mix(hidden + seen.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.config: Any = SimpleNamespace(hidden_size=size.width, get_text_config=lambda: self.config)
        self.symbols, self.places = nn.Embedding(SYMBOLS, size.width), nn.Embedding(size.longest, size.width)
        self.layers = nn.ModuleList(Layer(size.width) for _ in range(size.layers))
        self.head = nn.Linear(size.width, SYMBOLS)

    def forward(
        self, input_ids: Tensor, labels: Tensor, position_ids: Tensor | None = None, **_: Any
    ) -> Mean:
        """Padding is on the right, where causal attention does not look."""
        columns = torch.arange(input_ids.shape[1], device=input_ids.device)
        positions = columns[None] if position_ids is None else position_ids
        back = columns[:, None] - columns
        mask = (back >= 0) & (back <= positions[:, None, :, None])
        hidden = self.symbols(input_ids) + self.places(positions.clamp(max=self.places.num_embeddings - 1))
        for layer in self.layers:
            hidden = layer(hidden, mask)
        logits, targets = self.head(hidden[:, :-1]).flatten(0, 1), labels[:, 1:].flatten()
        return Mean(nn.functional.cross_entropy(logits, targets, reduction="sum"), (targets >= 0).sum())


def train(plugins: list[str], size: Size, device: torch.device) -> tuple[float, Tensor]:
    """The seconds for an update, and how the weights have moved. Half of each batch is padding."""
    model = Model(size)
    lengths = torch.randint(4, size.longest + 1, (4, size.rows)).tolist()
    batches = [pad([torch.randint(SYMBOLS, [n]).tolist() for n in each]) for each in lengths]
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    recipe = Recipe(
        model=model,
        step=lambda model, batch: model(**batch),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
        train_data=(data := Stopwatch(batches, size.steps, device)),
    )
    Engine(recipe, plugins=plugins, device=device).train()
    return data.per_step, nn.utils.parameters_to_vector(model.cpu().parameters()).detach() - before


def main(device: torch.device) -> None:
    size = Size(32, 4, 8, 48, steps=1) if device.type == "cpu" else Size(512, 12, 16, 512, steps=20)
    results = {name: train(plugins, size, device) for name, plugins in SIDES.items()}
    short = size._replace(steps=1)
    peaks = {name: peak_bytes(lambda: train(SIDES[name], short, device), device) for name in SIDES}  # noqa: B023
    (base, expected), rows, failures = results["plain"], [], []
    for name, (seconds, moved) in results.items():
        off, share = float((moved - expected).norm() / expected.norm()), peaks[name] / peaks["plain"]
        memory = f"{peaks[name] / 2**20:,.1f} MiB ({share:.2f})"
        rows.append(
            [
                name,
                duration([seconds]),
                ratio([seconds], [base]),
                memory,
                f"within {off:.0e}" if off else "the same",
            ]
        )
        if not off <= TOLERANCE:
            failures.append(f"{name} ends with other weights")
        if name != "plain" and share > 0.9:
            failures.append(f"{name} saves no memory")
    title = f"{size.layers} layers of width {size.width}, {size.rows} rows of up to {size.longest} tokens"
    show(title, ["", "per update", "ratio", "peak memory", "weights"], rows)
    sys.exit("; ".join(failures) or 0)


if __name__ == "__main__":
    sys.modules["transformers"] = util.module_from_spec(machinery.ModuleSpec("transformers", None))
    vars(sys.modules["transformers"])["PreTrainedModel"] = Model
    main(torch.empty(1, device=sys.argv[1]).device)
