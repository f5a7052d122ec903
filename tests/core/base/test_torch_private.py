"""Each private name of torch that the core uses still does what the core needs of it."""

import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from hookloop._base import torch_private


def test_persistent_buffers_include_the_empty_and_leave_out_caches():
    module = nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("empty", None)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert list(torch_private.persistent_buffers(module)) == ["kept", "empty"]


def test_the_version_counts_changes_unless_it_is_preserved():
    tensor = torch.zeros(1)
    before = torch_private.version(tensor)
    with torch_private.preserving_version(tensor):
        tensor.add_(1)
    assert torch_private.version(tensor) == before
    assert torch_private.version(tensor.add_(1)) > before


def test_module_versions_decide_how_weights_are_upgraded():
    state = nn.BatchNorm1d(1).state_dict()
    del state["num_batches_tracked"]  # which version 1 did not have
    assert torch_private.module_versions(state) == {"": {"version": 2}}
    assert nn.BatchNorm1d(1).load_state_dict(state, strict=False).missing_keys
    torch_private.set_module_versions(state, {"": {"version": 1}})
    assert not nn.BatchNorm1d(1).load_state_dict(state, strict=False).missing_keys


def test_a_scheduler_believes_that_a_marked_optimizer_has_stepped():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch_private.mark_stepped(optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    assert caught == []


def test_ended_workers_are_replaced_by_ones_that_see_the_dataset_as_it_is():
    loader = DataLoader([1], num_workers=1, persistent_workers=True)
    assert list(map(int, loader)) == [1]
    loader.dataset[0] = 2
    assert list(map(int, loader)) == [1]
    torch_private.end_persistent_workers(loader)
    assert list(map(int, loader)) == [2]


def test_ddp_without_its_hooks_reduces_nothing():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp, buckets = nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), []

        def note(state, bucket):
            buckets.append(bucket.index())
            (future := torch.futures.Future()).set_result(bucket.buffer())
            return future

        ddp.register_comm_hook(None, note)
        ddp(torch.ones(1)).backward()
        torch_private.remove_reducer_hooks(ddp)
        ddp(torch.ones(1)).backward()
        assert buckets == [0]
    finally:
        dist.destroy_process_group()


def test_modes_can_be_counted_and_popped():
    count, pop = torch_private.FUNCTION_MODES
    mode = BaseTorchFunctionMode().__enter__()
    assert (count(), pop(), count()) == (1, mode, 0)
    count, pop = torch_private.DISPATCH_MODES
    with FlopCounterMode(display=False):
        assert count() == 1
    assert count() == 0 and callable(pop)
