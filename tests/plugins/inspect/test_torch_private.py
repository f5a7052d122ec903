"""This fails when torch changes a private name that hookloop-inspect uses."""

import sys

import torch

from hookloop_inspect._torch_private import IMPORTED_BY_OPTIMIZERS


def test_the_preloaded_module_is_there_once_an_optimizer_is():
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    assert IMPORTED_BY_OPTIMIZERS in sys.modules
