"""A sharded checkpoint: a file of rows from each rank, and the usual file with all else.

In that one, a meta tensor stands in for each sharded tensor, and "shards" lists them in the files' order.
"""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base.containers import map_leaves, map_tensors
from .._base.shards import from_rows, is_sharded, local_shard, rows_of, whole
from .._base.state_dicts import identity
from . import archive
from .upgrade import DamagedError


class Rows:
    """A rank's part of a sharded tensor, as a plain tensor."""

    def __init__(self, values: Tensor, shape: torch.Size) -> None:
        self.values, self.shape = values, shape

    def __deepcopy__(self, memo: object) -> Rows:
        return self  # `as_rows` has made the copy


def as_rows(state: Any, *, copied: bool = False) -> Any:
    """The state with `Rows` for each sharded tensor, in host memory if `copied`. All ranks call this."""
    found: dict[object, Rows] = {}

    def convert(tensor: Any) -> Any:
        if not is_sharded(tensor):
            return tensor
        if not tensor.placements[0].is_shard(0):  # a plugin's norm, say
            return whole(tensor)
        values = local_shard(tensor)[0].detach()
        if (key := identity(values)) not in found:  # tied weights are kept once
            found[key] = Rows(values.to("cpu", copy=True) if copied else values, tensor.shape)
        return found[key]

    return map_tensors(convert, state)


def split(state: dict[str, Any]) -> tuple[dict[str, Any], list[Tensor], list[Tensor]]:
    """The state with stand-ins, the stand-ins, and this rank's rows of each."""
    stand_ins: dict[Rows, Tensor] = {}

    def replace(leaf: Any) -> Any:
        if not isinstance(leaf, Rows):
            return leaf
        return stand_ins.setdefault(leaf, torch.empty(leaf.shape, dtype=leaf.values.dtype, device="meta"))

    rest = map_leaves(replace, as_rows(state))
    return rest, list(stand_ins.values()), [rows.values for rows in stand_ins]


def new_names(path: Path, ranks: int) -> list[str]:
    """Unused names for shard files. A step may be saved twice, and its old files must last until then."""
    token = secrets.token_hex(4)
    return [f"{path.stem}.{token}.rank-{rank}.shard" for rank in range(ranks)]


def files_of(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{path.stem}.*.shard"))


def remove_orphans(folder: Path) -> None:
    """Remove the shard files that a killed save has left. The caller must hold the folder's lock."""
    for file in folder.glob("step-*.shard"):
        stem = file.name.partition(".")[0]
        if not (folder / f"{stem}.pt").exists() and not (folder / f"{stem}.damaged").exists():
            file.unlink(missing_ok=True)


@dataclass
class ShardFiles:
    """The shard files of one checkpoint."""

    paths: list[Path]
    stand_ins: list[Tensor]

    @classmethod
    def take_from(cls, state: dict[str, Any], path: Path) -> ShardFiles | None:
        if not (entry := state.pop("shards", None)):
            return None
        return cls([path.with_name(Path(name).name) for name in entry["files"]], entry["tensors"])

    def verify(self, path: Path) -> None:
        for part in self.paths:
            try:
                part.stat()
            except FileNotFoundError:
                raise DamagedError(f"{path} is unusable: its shard {part.name} is missing") from None
            archive.read(part, lazily=True)

    def fill(self, state: dict[str, Any], mesh: Any = None) -> dict[str, Any]:
        """The state with whole tensors for the stand-ins, or with this rank's shards if a mesh is given."""
        rank, ranks = (mesh.get_local_rank(), mesh.size()) if mesh else (0, 1)
        needed: set[Tensor] = set()
        map_tensors(needed.add, state)
        wanted = {number: each for number, each in enumerate(self.stand_ins) if each in needed}
        if ranks == len(self.paths):
            own = archive.read(self.paths[rank], verify=False)
        else:
            own = self._regrouped(wanted, rank, ranks)
        made = {
            each: from_rows(own[number], each.shape, mesh) if mesh else own[number]
            for number, each in wanted.items()
        }
        return map_tensors(lambda tensor: made.get(tensor, tensor), state)

    def _regrouped(self, wanted: dict[int, Tensor], rank: int, ranks: int) -> dict[int, Tensor]:
        """This rank's rows of each wanted tensor, from files that another number of ranks has written."""
        mine = {number: rows_of(len(each), rank, ranks) for number, each in wanted.items()}
        own = {
            number: torch.empty(len(mine[number]), *each.shape[1:], dtype=each.dtype, device="cpu")
            for number, each in wanted.items()
        }
        for writer, path in enumerate(self.paths):
            theirs = archive.read(path, lazily=True, verify=False)
            for number, each in wanted.items():
                source, target = rows_of(len(each), writer, len(self.paths)), mine[number]
                first, end = max(source.start, target.start), min(source.stop, target.stop)
                if first < end:
                    rows = theirs[number][first - source.start : end - source.start]
                    own[number][first - target.start : end - target.start] = rows
        return own
