"""Finding a batch's lengths, and the tensors whose padding can be trimmed."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hookloop import map_tensors

Piece = tuple[list[int], dict[str, int]]
Lengths = NDArray[np.int64]
Labels = Literal["decoder", "classes", "any"]
"""What the model's `labels` are, where the model tells: a decoder's tokens, or a sequence's classes."""

_MASK = "attention_mask"
# The inputs that the mask belongs to in Transformers. Their padding need not be one value.
_MASKED = {"input_ids", "inputs_embeds", "input_values", "input_features", "token_type_ids", "position_ids"}
_DECODER = ("labels", "decoder_input_ids", "decoder_attention_mask")
_IGNORED = -100
_USUAL_PADDING = (0, _IGNORED)
_NO_COINCIDENCE = 16  # this many equal values in the padded places count as padding, whatever the value


class Padding:
    """The lengths and the padding of one batch. They are read from the host's copy of it."""

    def __init__(
        self, batch: Any, on_host: Callable[[Tensor], Tensor], trim: Collection[str], labels: Labels
    ):
        self._on_host, self._trim = on_host, trim
        self._tensors = {key: part for key, part in _parts(batch).items() if isinstance(part, Tensor)}
        self._own_labels = labels != "any" or any(str(key).startswith("decoder_") for key in self._tensors)
        self._decoder = self._find_decoder_lengths() if labels == "decoder" else {}
        self._sources = self._find_lengths()
        """The lengths of each tensor that has some."""
        if self._sources:
            self.size = len(next(iter(self._sources.values())))
        else:
            sizes: set[int] = set()
            map_tensors(lambda tensor: sizes.update(tensor.shape[:1]), batch)
            self.size = sizes.pop() if len(sizes) == 1 else 0
        self.widths = {key: self._tensors[key].shape[1] for key in self._sources}
        self.width = max(self.widths.values(), default=1)

    def _find_decoder_lengths(self) -> dict[str, Lengths]:
        """A decoder is causal, so nothing after a row's last label affects the loss."""
        labels = self._tensors.get("labels")
        if labels is None or labels.ndim != 2 or labels.is_floating_point() or not labels.numel():
            return {}
        keys = [key for key in _DECODER if key in self._tensors]
        if any(self._tensors[key].shape != labels.shape for key in keys):
            return {}
        real = self._on_host(labels) != _IGNORED
        if "labels_len" in self._tensors and real.all():  # they are padded with something else
            return {}
        if "decoder_attention_mask" in keys:
            real |= self._on_host(self._tensors["decoder_attention_mask"]) != 0
        return dict.fromkeys(keys, _ends(real))

    def _find_lengths(self) -> dict[str, Lengths]:
        found = {}
        for key, tensor in self._tensors.items():
            given = self._tensors.get(f"{key}_len")
            if key == _MASK and tensor.ndim == 2 and tensor.numel():
                lengths = _ends(self._on_host(tensor) != 0)
            elif key in self._decoder:
                lengths = self._decoder[key]
            elif given is not None and tensor.ndim > 1 and given.shape == tensor.shape[:1] and len(given):
                if given.is_floating_point():  # shares of the width, as SpeechBrain has them
                    continue
                lengths = self._on_host(given).numpy()
            else:
                continue
            if lengths.max() <= tensor.shape[1]:
                found[key] = lengths.astype(np.int64).clip(1)
        return found if len({len(lengths) for lengths in found.values()}) == 1 else {}

    @property
    def has_lengths(self) -> bool:
        return bool(self._sources)

    @property
    def least_frames(self) -> int:
        """A lower bound on the batch's frames after trimming, which is quick to compute."""
        return int(np.max(list(self._sources.values()), axis=0).sum()) if self._sources else self.size

    @functools.cached_property
    def lengths(self) -> Lengths:
        """Each row's length: the most frames that any of its tensors needs."""
        needs = [self._trimmed.get(key, np.full(self.size, width)) for key, width in self.widths.items()]
        longest: Lengths = np.max([np.ones(self.size, np.int64), *needs], axis=0)
        return longest

    def whole(self, rows: list[int]) -> Piece:
        """These rows, with all their padding."""
        return rows, self.widths

    def piece(self, rows: list[int]) -> Piece:
        """These rows, trimmed to the longest of them."""
        return rows, self.widths | {key: int(lengths[rows].max()) for key, lengths in self._trimmed.items()}

    @property
    def untrimmed(self) -> list[str]:
        """Tensors that are as wide as one that is trimmed, and hold more than padding beyond its lengths."""
        shapes = {self._tensors[key].shape[:2] for key in self._trimmed}
        return [
            key
            for key, each in self._tensors.items()
            if each.shape[:2] in shapes and key not in self._trimmed
        ]

    @functools.cached_property
    def _trimmed(self) -> dict[str, Lengths]:
        """The lengths to which each tensor can safely be trimmed."""
        trimmed: dict[str, Lengths] = {}
        for source, lengths in sorted(self._sources.items(), key=lambda pair: pair[1].sum()):
            if source in self._decoder:
                trimmed[source] = lengths
                continue
            shape = self._tensors[source].shape[:2]
            alike = [key for key, each in self._tensors.items() if each.shape[:2] == shape]
            others = [key for key in alike if key not in self._sources and key not in trimmed]
            along = [key for key in others if self._goes_with(key, source)]
            if along != others and shape.numel() - lengths.sum() < _NO_COINCIDENCE:
                return {}  # too little padding to tell which other tensors have an entry for each frame
            if source == _MASK:
                certain = bool(along or _MASKED & {*alike})  # or it masks another axis, as Whisper's does
            elif lengths.max() == shape[1]:
                certain = not self._is_padded_on_the_left(source, lengths)
            else:
                certain = self._is_padded(source, lengths)
            if certain:
                trimmed |= dict.fromkeys([source, *along], lengths)
        return trimmed

    def _goes_with(self, key: str, source: str) -> bool:
        """Whether the tensor `key` has the lengths of the tensor `source`."""
        if key in self._trim or (source == _MASK and key in _MASKED):
            return True
        if self._own_labels and (key == "labels" or str(key).startswith("decoder_")):
            return False
        return self._is_padded(key, self._sources[source], like="input_ids" if source == _MASK else source)

    def _is_padded_on_the_left(self, key: str, lengths: Lengths) -> bool:
        """Whether the shortest row starts with one value where it should end with one."""
        row, length = self._on_host(self._tensors[key])[int(lengths.argmin())], int(lengths.min())
        start, end = row[: len(row) - length].flatten(), row[length:].flatten()
        return bool((start == start[:1]).all() and (end != end[:1]).any())

    def _is_padded(self, key: str, lengths: Lengths, like: str = "") -> bool:
        """Whether it holds one value beyond the lengths, and that is plausibly padding."""
        tensor = self._on_host(self._tensors[key])
        beyond = torch.from_numpy(np.arange(tensor.shape[1]) >= lengths[:, None])
        values = tensor[beyond].flatten()
        if not len(values) or (values[0].item() in _USUAL_PADDING and (values == values[0]).all()):
            return True
        original = self._tensors.get(like)
        if original is not None and torch.equal(
            tensor, self._on_host(original)
        ):  # labels that copy the input
            return True
        enough = int(beyond.sum()) >= _NO_COINCIDENCE
        return enough and bool((values == values[0]).all()) and not (tensor == values[0]).all()


def _ends(real: Tensor) -> Lengths:
    """For each row, the column after its last true value. Padding on the left therefore stays."""
    ends: Lengths = (real.numpy() * np.arange(1, real.shape[1] + 1)).max(1)
    return ends


def _parts(batch: Any) -> Mapping[Any, Any]:
    if isinstance(batch, Mapping):
        return batch
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name, None) for field in dataclasses.fields(batch)}
    return batch._asdict() if isinstance(batch, tuple) and hasattr(batch, "_asdict") else {}
