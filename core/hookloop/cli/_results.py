"""Writing `forward`'s results in constant memory."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import pickle
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from ._console import logger

Result = dict[str, Any]
_PARCEL_BYTES = 2**22


class _Spool:
    """A list on the disk, which is filled and then read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0

    def append(self, item: object) -> None:
        pickle.dump(item, self._file)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))


def jsonable(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null. A complex number becomes a pair."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, complex):
        return jsonable([value.real, value.imag])
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if value is None or isinstance(value, str | int) else str(value)


def write_jsonl(results: Iterable[Result], path: Path) -> int:
    count = 0
    with path.open("w", encoding="ascii") as file:
        for result in results:
            file.write(json.dumps(jsonable(result)) + "\n")
            count += 1
    return count


def write_npz(results: Iterable[Result], path: Path) -> int:
    """Entries are `NUMBER/KEY`. A `seq_tag` is a value like any other, and never part of a name."""
    import numpy as np

    count = 0
    with tempfile.TemporaryFile(dir=path.parent) as index, zipfile.ZipFile(path, "w") as archive:
        archive.filelist = _Spool(index)  # type: ignore[assignment]  # zipfile keeps 500 bytes an entry
        for result in results:
            for key, value in result.items():
                array = np.asarray(value)
                name = f"{count}/{quote(str(key), safe='')}.npy"
                with archive.open(name, "w", force_zip64=array.nbytes > 2**30) as entry:
                    np.save(entry, array.astype(str) if array.dtype.hasobject else array, allow_pickle=False)
            archive.NameToInfo.clear()
            count += 1
    return count


def on_first_rank(results: Iterable[Result], data: Any, ranks: Any) -> Iterator[Result]:
    """Every rank's results on rank 0, and none elsewhere. The ranks need no disk in common."""
    with tempfile.TemporaryFile() as file:
        spool, fingerprint = _Spool(file), hashlib.blake2b()
        for result in results:
            fingerprint.update(pickle.dumps(result))  # all of it, since tags may repeat
            if ranks.rank == 0:
                yield result
            else:
                spool.append(result)
        waiting = itertools.islice(spool, _without_repeats(len(spool), data))
        if len(set(ranks.gather(fingerprint.digest()))) == 1:
            waiting = itertools.islice(spool, 0)
            if ranks.rank == 0:
                logger.warning("all ranks gave the same results, which are written once; shard the data")
        while any(parcels := ranks.gather(_parcel(waiting))):
            if ranks.rank == 0:
                yield from (result for parcel in parcels for result in parcel)


def _without_repeats(count: int, data: Any) -> int:
    """A DistributedSampler evens out the ranks by ending some with a sequence that another one has had."""
    from torch.utils.data import DistributedSampler

    samplers = getattr(data, "sampler", None), getattr(getattr(data, "batch_sampler", None), "sampler", None)
    for sampler in samplers:
        if type(sampler) is DistributedSampler and count == len(sampler):
            return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return count


def _parcel(results: Iterator[Result]) -> list[Result]:
    parcel, size = [], 0
    for result in results:
        parcel.append(result)
        size += sum(getattr(value, "nbytes", 0) + 200 for value in result.values())
        if size > _PARCEL_BYTES:
            break
    return parcel
