"""The feed: what the data is told about the run, and how each pass is divided among the ranks."""

import logging
from collections.abc import Generator, Mapping
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.utils.data import DataLoader

from .._api.engine_aware import DataContext
from .._api.run import Run, warn_once
from .._api.run_state import Requests
from .._base import rng
from .._base.containers import map_tensors
from .._base.errors import EngineError
from .._base.loaders import is_indexed_loader, length, outermost, set_epoch
from .._base.ranks import Ranks
from .._base.torch_private import end_persistent_workers
from .prepare import lengths_path, unless_stopped
from .sameness import agree, differing, follows_its_sampler, is_sequence, same_content, same_order
from .share import Division, Share
from .stand_ins import SharedStreams

log = logging.getLogger("hookloop")


class Feed:
    """Starts passes over the data for training and evaluation. Its state is the same on all ranks."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self._run, self._ranks = run, ranks
        self._context = DataContext(seed=ranks.gather(run.seed)[0])
        self.streams = SharedStreams()
        """The random numbers with which all ranks order the training data that they divide."""
        self._seeded_loaders: WeakSet[Any] = WeakSet()
        self._undivided: dict[int, Any] = {}
        """By `id`, the data that would divide itself, but differs between the ranks."""
        self._logged = False

    def share_streams(self) -> None:
        """Start the shared random numbers from rank 0's, which are those that one process would have."""
        self.streams.state = self._ranks.gather(rng.capture(rng.CPU))[0]

    def tell(self, data: Any, epoch: int | None, *, evaluation: bool = False) -> None:
        """Give the data the context of its next pass, and the epoch if there is one."""
        context = self._context._replace(evaluation=evaluation, divide=id(data) not in self._undivided)
        for part in outermost(data, "set_data_context"):
            part.set_data_context(context)
        if epoch is not None:
            set_epoch(data, epoch, legacy=self._context.legacy)

    def prepare(self, sets: Mapping[str | None, Any], epoch: int | None, requests: Requests) -> None:
        """Let data do its slow work, and compare the ranks' content and plans. May raise `Stopped`."""
        pending, plans = dict(sets), dict[str | None, Any]()
        for fresh in (False, True):  # a rank's cached lengths may be out of date
            unless_stopped(requests, self._ranks, self._preparations(pending, epoch, fresh, plans))
            everyones = self._ranks.gather(plans)
            for name, data in list(pending.items()):
                keys = {key for _, key in differing([each.get(name, {}) for each in everyones])}
                if keys - {"plan"} and not self._context.legacy:
                    self._undivided[id(data)] = data
                if "plan" not in keys or id(data) in self._undivided:
                    del pending[name]
            if not pending:
                return
        if not self._context.legacy:
            raise EngineError(
                "the ranks have the same items but have planned different batches for "
                f"{next(iter(pending)) or 'the data'}, so some would be left out. Give Batches the same seed "
                "and options on every rank, and supply `lengths` if they vary from reading to reading"
            )

    def _preparations(
        self, sets: Mapping[str | None, Any], epoch: int | None, fresh: bool, plans: dict[str | None, Any]
    ) -> Generator[None, None, None]:
        for name, data in sets.items():
            plans[name] = {}
            for number, part in enumerate(outermost(data, "prepare_epoch")):
                # A wrapper may count epochs in its own way, and its parts cannot share one file.
                when, path = (epoch, lengths_path(self._run.run_dir, name)) if part is data else (None, None)
                with rng.undisturbed(self._run.device):  # a resumed run prepares where a whole one does not
                    self.tell(data, None, evaluation=name != "train")
                    checksums = yield from part.prepare_epoch(when, path, fresh)
                plans[name] |= {(number, key): value for key, value in (checksums or {}).items()}

    def for_training(self, data: Any, before: Division) -> Share:
        """Begin the pass of `run.epoch`, after `tell`. `before` is the last one's. All ranks call this."""
        if self._context.legacy:
            return self.resumed(data, Division())
        share = self._divide(data, self.streams, self._run.epoch, before)
        if self._ranks.rank == 0 and self._ranks.world_size > 1 and not self._logged:
            self._logged = True
            if share.division.by:
                log.info("train_data is the same on all ranks, so batch i goes to rank i mod N")
            elif id(data) in self._undivided or not outermost(data, "set_data_context"):
                log.info("train_data differs between the ranks, so each trains on all of its own")
        return share

    def resumed(self, data: Any, division: Division, first: int = 0) -> Share:
        """Begin a training pass whose division is known. A rank may call this alone."""
        ranks, seed = Ranks() if self._context.legacy else self._ranks, self._context.seed
        return self._started(Share(data, ranks, self.streams, division, self._run.epoch, seed), first)

    def for_evaluation(self, data: Any, epoch: int | None, *, together: bool = True) -> Share:
        """Begin a pass of evaluation or `forward`. Only if all ranks call this `together` is data divided."""
        if together and epoch is None:  # in training, all sets are prepared when the epoch begins
            self.prepare({None: data}, None, Requests())
        self.tell(data, epoch, evaluation=True)
        with rng.undisturbed(rng.CPU):
            rng.seed_host(self._context.seed)
            streams = SharedStreams(rng.capture(rng.CPU))
        if together:
            return self._divide(data, streams, None, Division())
        share = self._started(Share(data, Ranks(), streams, Division(), None, self._context.seed))
        share.compare_workers()
        return share

    def _divide(self, data: Any, streams: SharedStreams, epoch: int | None, before: Division) -> Share:
        division, is_stream = self._decide(data, before)
        share = self._started(Share(data, self._ranks, streams, division, epoch, self._context.seed))
        share.compare_workers()
        if share.division.copies > 1:
            warn_once(
                self._run,
                "each of the DataLoader's workers reads the whole stream. The repeats are dropped, so more "
                "than one worker gains nothing until the dataset divides itself by get_worker_info()",
            )
        if is_stream:
            share.compare_ranks()
        return share

    def _decide(self, data: Any, before: Division) -> tuple[Division, bool]:
        """How to divide the data, and whether that has yet to be found from its first batches."""
        ranks = self._ranks
        if ranks.world_size == 1:
            return Division(), False
        replicas = [part.num_replicas for part in outermost(data, "num_replicas")]
        divides_itself = bool(outermost(data, "set_data_context")) or any(each != 1 for each in replicas)
        loaders = list(filter(is_indexed_loader, outermost(data, DataLoader)))
        kind = divides_itself, is_sequence(data), follows_its_sampler(data), len(loaders), length(data)
        if not agree(ranks, kind) or divides_itself:
            return Division(), False
        if is_sequence(data):
            return Division("index" if self._same_content(data, before) else None), False
        if before.by == "stride":  # `require_same_stream` will notice if that no longer holds
            return Division("stride", shared=True), False
        if not loaders or None in (orders := [same_order(loader, ranks) for loader in loaders]):
            return Division(), True
        if not (all(orders) and all(self._same_content(loader, before) for loader in loaders)):
            return Division(), False
        # A wrapper may itself divide what its loaders give, so it is compared as a stream.
        return (Division("sampler"), False) if follows_its_sampler(data) else (Division(shared=True), True)

    def _same_content(self, data: Any, before: Division) -> bool:
        if (same := same_content(data, self._ranks)) is None and not before.by:
            warn_once(
                self._run,
                "a dataset's items change from reading to reading in a way that no seed controls, so they "
                "cannot be compared and each rank takes all of its own. If the ranks have the same dataset, "
                "give its DataLoader a DistributedSampler",
            )
        return bool(before.by) if same is None else same

    def _started(self, share: Share, first: int = 0) -> Share:
        for loader in outermost(share.data, DataLoader) if self._ranks.world_size > 1 else ():
            if loader.persistent_workers and loader not in self._seeded_loaders:
                end_persistent_workers(loader)  # workers that the user has started have one seed on all ranks
                self._seeded_loaders.add(loader)
        share.start(first)
        return share

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._context.seed, "legacy": self._context.legacy, "streams": self.streams.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._context = DataContext(seed=state["seed"], legacy=state["legacy"])
        self.streams.state = map_tensors(Tensor.cpu, state["streams"])
