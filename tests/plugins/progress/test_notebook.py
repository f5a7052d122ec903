"""The bar in a real Jupyter kernel."""

import pytest
from jupyter_client.manager import KernelManager

CELL = """
import itertools, torch
from hookloop import Engine, Recipe
from hookloop_progress import Progress

def step(model, batch):
    if batch == "fail":
        raise KeyError
    if batch == 2 and model.training:
        print("from the step")
    return {"loss": model.bias.sum(), "<b>": 0.25}

def train(data):
    model = torch.nn.Linear(1, 1)
    recipe = Recipe(model=model, step=step, train_data=data, eval_data=[0], epochs=2, monitor="dev/<b>")
    Engine(recipe, plugins=[Progress(live=True, clock=itertools.count().__next__)], device="cpu").train()

train(range(4))
"""


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs a cell, and gives its outputs as pairs of a kind and a content."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec_manager.kernel_dirs = []  # so that the kernel is this Python, and none of the user's
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.client()

    def execute(code):
        messages = []
        client.execute_interactive(code, output_hook=messages.append, timeout=120)
        outputs = [(each["msg_type"], each["content"]) for each in messages]
        return [(kind, content) for kind, content in outputs if kind not in ("status", "execute_input")]

    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield execute
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_one_output_is_updated_in_place_and_ends_with_the_result(execute):
    outputs = execute(CELL)
    assert "".join(content["text"] for kind, content in outputs if kind == "stream") == "from the step\n" * 2
    kinds, frames = zip(*[output for output in outputs if output[0] != "stream"], strict=True)
    assert kinds[0] == "display_data" and set(kinds[1:]) == {"update_display_data"}
    (first_id,) = {frame["transient"]["display_id"] for frame in frames}

    halfway = [frame["data"] for frame in frames if " 50.0%" in frame["data"]["text/plain"]]
    assert ["dev/<b> 0.25" in each["text/plain"] for each in halfway] == [False, True]
    page = halfway[1]["text/html"]
    assert '<progress value="0.5000">' in page and "dev/&lt;b&gt; 0.25" in page
    last = frames[-1]["data"]["text/plain"]
    assert last.startswith("epoch 2/2  100.0%  finished 4 steps") and last.endswith("dev/<b> 0.25")

    *_, (_, bar), (kind, error) = execute("train([0, 'fail', 0, 0])")
    assert (kind, error["ename"]) == ("error", "KeyError")
    assert bar["transient"]["display_id"] != first_id and "stopped after 1 step" in bar["data"]["text/plain"]
