"""The protocol through which the engine talks to data that plans its own epochs, such as `Batches`."""

from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol


class DataContext(NamedTuple):
    """What the engine tells the data before each pass."""

    seed: int = 0
    """The run's seed, for data that has none of its own."""
    evaluation: bool = False
    """Whether the pass is for evaluation or `forward`, whose random numbers should be the same each time."""
    legacy: bool = False
    """Whether the run began with checkpoint format 1 or 2, and so keeps the batches of those releases."""
    divide: bool = True
    """False if each rank has data of its own, and so must give all of it."""


class EngineAware(Protocol):
    """Data that divides itself among the ranks, and that the engine helps with seeds, stops and resumes.

    Each method is optional. A wrapper passes them on one by one, or all at once with `__getattr__`.
    """

    def set_data_context(self, context: DataContext) -> None:
        """Take the context of the next pass. The engine does not divide data that has this method."""

    def prepare_epoch(
        self, epoch: int | None, path: Path | None, fresh: bool = False
    ) -> Generator[None, None, Mapping[str, int | None]]:
        """Do the slow work for an epoch (None is the current one), and yield often so that a stop is heard.

        Results may be cached at `path`. The generator returns checksums by name: "plan" for the epoch's
        plan, and any others for the content, with None for one that cannot be compared. If the ranks' content
        differs, `divide` is False from then on. If only their plans differ, the engine calls this again with
        `fresh`, which means to use no cached result, and refuses plans that still differ.
        """

    def regroup_states(self, states: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], int] | None:
        """Turn the `state_dict`s of another number of ranks into this rank's, and its count of batches done.

        None means that this is not possible, and the epoch then starts again.
        """

    def dataset_indices(self) -> Sequence[int]:
        """For each `seq_idx` of the latest evaluation pass, the index of that sequence in the dataset."""
