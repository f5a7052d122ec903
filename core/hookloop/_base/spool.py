"""A list on the disk."""

import pickle
from collections.abc import Iterator
from typing import IO, Any


class Spool:
    """A list in a temporary file, which is first filled and then read."""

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
