"""These fail when torch changes a private name that the bf16 plugin uses."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from hookloop_bf16._torch_private import compile_only_inline, function_modes, is_transformed


@pytest.mark.slow
def test_a_function_is_traced_inline_and_gets_no_graph_of_its_own():
    def inner(x):
        return x.sin()

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    graphs = []
    compile_only_inline(inner)
    torch.compile(lambda x: inner(x).cos(), backend=backend, fullgraph=True)(torch.ones(2))
    assert len(graphs) == 1 and "sin" in graphs[0]
    torch.compile(inner, backend=backend)(torch.ones(2))
    assert len(graphs) == 1


def test_the_active_modes_are_listed():
    with TorchFunctionMode() as mode:
        assert function_modes() == [mode]
    assert function_modes() == []


def test_a_tensor_under_vmap_is_recognized():
    seen = []
    torch.vmap(lambda x: seen.append(is_transformed(x)) or x)(torch.ones(2))
    assert seen == [True] and not is_transformed(torch.ones(2))
