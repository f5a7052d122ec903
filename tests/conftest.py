import os
from pathlib import Path

import pytest
import torch

pytest_plugins = ["devices"]

# Tests run side by side and start processes of their own; more threads only fight for the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# When the garbage collector finds a loader with persistent workers, torch waits so long for each of them.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5

# The processes that tests start import the shared helpers too.
SEARCHED = [str(Path(__file__).with_name("helpers")), os.getenv("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, SEARCHED))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("network"):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
