"""Two real ranks, with data of uneven length. Run as a script, this file is one of them."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hookloop import Engine, Recipe
from hookloop.data import Batches
from hookloop_progress import Progress
from hookloop_tensorboard import TensorBoard
from kit import Events, Slope

pytestmark = pytest.mark.slow


def test_figures_cover_all_ranks_and_one_rank_speaks(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, __file__, tmp_path], check=True, timeout=240)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for found in (first, second):
        assert found["3 and 5"] == [[2 / 8, None], [4 / 8, None], [6 / 8, 2], [7 / 8, 1], [1, 0]]
        assert found["0 and 4"] == [[1 / 4, None], [2 / 4, None], [3 / 4, 1], [1, 0]]
        assert found["sharded"] == [[4 / 9, None], [8 / 9, None], [1, 0]]
    log = (tmp_path / "0.log").read_text()
    assert "remaining 0:00:01, run remaining 0:00:01, 87.5% complete" in log and "finished 8 steps" in log
    assert "remaining 0:00:01, run remaining 0:00:01, 75.0% complete" in log and "finished 4 steps" in log
    assert (tmp_path / "1.log").read_text() == ""
    assert [path.name for path in tmp_path.glob("curves*")] == ["curves0"]


def one_rank(folder, rank):
    logging.basicConfig(filename=folder / f"{rank}.log", level=logging.WARNING)
    logging.getLogger("hookloop.progress").setLevel(logging.INFO)
    found = {}
    for name, data in {
        "3 and 5": [rank] * (3, 5)[rank],
        "0 and 4": [rank] * (0, 4)[rank],
        "sharded": Batches([{"x": [1]}] * 9, max_seqs=2),
    }.items():
        events = Events()
        progress = Progress(interval=0, clock=lambda events=events: len(events.windows))
        recipe = Recipe(model=Slope(), step=lambda m, b: m(rank + 1.0), train_data=data)
        Engine(
            recipe, plugins=[progress, events, TensorBoard(log_dir=folder / f"curves{rank}")], device="cpu"
        ).train()
        figures = [[each.metrics["complete"], each.metrics.get("remaining")] for each in events.windows]
        found[name] = figures
    (folder / f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    one_rank(Path(sys.argv[1]), int(os.environ["RANK"]))
