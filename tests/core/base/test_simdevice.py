"""The simulated device is as strict as the tests on it assume."""

import pytest
import torch


def test_it_refuses_what_a_gpu_would_and_counts_reads(sim):
    ones = torch.ones(3, device="sim")
    assert (ones * 2).sum().item() == 6 and sim.reads == 1
    with pytest.raises(RuntimeError, match="one device"):
        ones + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        ones.uniform_(generator=torch.Generator())
    sim.float64 = False
    with pytest.raises(TypeError, match="float64"):
        ones.double()
