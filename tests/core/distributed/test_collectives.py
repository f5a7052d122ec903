"""Two real ranks whose step function makes collectives of its own, or checkpoints a layer twice."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from kit import assert_same_weights
from tests.core.distributed import collectives_job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collectives")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", collectives_job.__file__, folder]
    done = subprocess.run(launch, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return [SimpleNamespace(**torch.load(folder / f"{rank}.pt")) for rank in range(2)]


def test_a_contrastive_model_trains_as_one_process_with_the_whole_batch(ranks):
    batches = collectives_job.pairs(7)
    expected = collectives_job.train_towers([torch.cat(batches[n : n + 2], 1) for n in (0, 2, 4)])
    for whole, resumed, sharded, lines in (rank.contrastive_runs for rank in ranks):
        torch.testing.assert_close([whole, sharded], [expected] * 2, rtol=1e-9, atol=1e-11)
        assert_same_weights(resumed[1], whole[1])
        assert sum("leaves out its last batch" in line for line in lines) == 2


def test_an_uneven_first_window_is_refused_only_if_the_step_makes_collectives(ranks):
    for rank in ranks:
        assert all("does not fill one window on every rank" in each for each in rank.first_window[:4])
        assert rank.first_window[4:] == [1] * 4


def test_evaluation_counts_each_batch_once(ranks):
    expected = [{"loss": (190 + 50) / 21, "rows": 21}, {"loss": 3, "rows": 1}]
    assert [rank.evaluations for rank in ranks] == [expected] * 2


def test_a_plugins_collective_outside_the_step_leaves_no_batch_out(ranks):
    assert [rank.plugins_collective for rank in ranks] == [[-3 - 5 - 100]] * 2


def test_pieces_are_refused(ranks):
    assert all("cannot cut its batches into pieces" in rank.pieces for rank in ranks)


def test_closing_the_steps_on_one_rank_stops_all_with_a_checkpoint(ranks):
    assert [rank.closed_on_one_rank for rank in ranks] == [
        (3, ["step-0000000004.pt", "step-0000000006.pt"])
    ] * 2


def test_the_engine_leaves_the_default_process_group_to_the_user(ranks):
    assert [rank.default_group_is_unused for rank in ranks] == [0, 0]


def test_a_layer_in_two_reentrant_checkpoints_is_summed_whole_and_other_models_overlap(ranks):
    for shared, separate, late in (rank.checkpointed for rank in ranks):
        assert shared == ([-12], [False] * 3)
        assert separate == ([-4.5, -7.5], [False, True, True])
        assert "use_reentrant=False" in late
