"""Real jobs under torchrun, on loopback, against one process."""

import itertools
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

import gan
from kit import assert_same_weights, network
from tests.core.distributed import ranks_job

pytestmark = pytest.mark.slow

CASES = "routes turns micro_batches resumed resumed_loader thawed calibrated dropout skips spoiled"
CASES += " inference collectives refusals"


def torchrun(folder, cases, nodes, processes):
    """Each agent's exit status, and what they all wrote."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launch += [f"--nnodes={nodes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    with ExitStack() as stack:
        log, agents = stack.enter_context((folder / "log").open("w")), []
        for node in range(nodes):
            command = [*launch, f"--node-rank={node}", ranks_job.__file__, folder, *cases.split()]
            agents.append(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)))
            stack.callback(agents[-1].terminate)
        return [agent.wait(240) for agent in agents], (folder / "log").read_text()


@pytest.fixture(scope="module", params=[(2, 1), (1, 3)], ids=["two nodes", "three processes"])
def job(request, tmp_path_factory):
    folder, (nodes, processes) = tmp_path_factory.mktemp("job"), request.param
    statuses, log = torchrun(folder, CASES, nodes, processes)
    assert not any(statuses), log
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(nodes * processes)]
    found = {case: [rank[case] for rank in ranks] for case in CASES.split()}
    return SimpleNamespace(folder=folder, size=len(ranks), **found)


def by_hand(seed, size):
    """One process that takes all ranks' batches of a window."""
    model, optimizers, shards, accumulate = ranks_job.routed_work(seed, size)
    total = count = 0
    for start in range(0, max(map(len, shards)), accumulate):
        window = [batch for shard in shards for batch in shard[start : start + accumulate]]
        means = [mean for batch in window if (mean := ranks_job.routed(model, batch))]
        if any(mean.count for mean in means):
            model.zero_grad()
            (sum(mean.total for mean in means) / sum(mean.count for mean in means)).backward()
            for optimizer in optimizers:
                optimizer.step()
        total += sum(mean.total.item() for mean in means)
        count += sum(mean.count.item() for mean in means)
    return model.state_dict(), total / count, sum(map(len, shards))


def test_uneven_data_unused_parameters_and_missing_losses_give_what_one_process_does(job):
    for seed, found in enumerate(zip(*job.routes, strict=True)):
        torch.testing.assert_close(found[0], by_hand(seed, job.size), rtol=1e-9, atol=1e-11)
        for weights, *numbers in found:
            assert_same_weights(weights, found[0][0])
            assert numbers == list(found[0][1:])


def test_turns_on_uneven_ranks_give_what_one_process_does(job):
    for seed, found in enumerate(zip(*job.turns, strict=True)):
        counters = gan.by_hand(expected := gan.build(dropout=0), ranks_job.turn_windows(seed, job.size))
        torch.testing.assert_close(found[0][0], expected.state_dict(), rtol=0, atol=1e-5)
        for weights, *numbers in found:
            assert_same_weights(weights, found[0][0])
            assert tuple(numbers) == counters


@pytest.mark.parametrize("place", ["forward", "early backward", "last backward"])
def test_ranks_that_cut_differently_recover_together_when_one_runs_out_of_memory(job, place):
    for (weights, history, _), (expected, expected_history, _) in (rank[place] for rank in job.micro_batches):
        torch.testing.assert_close(weights, expected)
        assert history == [pytest.approx(epoch) for epoch in expected_history]
    assert job.micro_batches[1][place][0][2]["microbatch"] == {"limit": 300}


def test_memory_that_no_cut_is_enough_for_ends_all_ranks(job):
    assert all("cannot cut further" in rank["hopeless"] for rank in job.micro_batches)


def test_with_every_plugin_replicas_stay_equal_and_each_resume_is_exact(job):
    (weights, history), _, figures = job.resumed[0]
    assert all(len(set(values)) > 1 for values in figures)
    for whole, parts, own_figures in job.resumed:
        assert own_figures == figures and len(parts) >= 5
        for found in [whole, *parts]:
            assert_same_weights(found[0], weights)
            assert found[1] == history


def test_a_loader_with_a_distributed_sampler_resumes_exactly(job):
    for whole, resumed in job.resumed_loader:
        assert_same_weights(resumed, whole)


def test_another_number_of_ranks_keeps_the_optimizer_and_says_what_it_lost(job, tmp_path, caplog):
    run_dir = shutil.copytree(job.folder / "stopped", tmp_path / "run")
    _, history = ranks_job.full_run([], run_dir)
    assert f"{job.size} ranks and this job has 1" in caplog.text and "not the random streams" in caplog.text
    last = torch.load(max(run_dir.glob("checkpoints/*.pt")))
    assert len(history) == 2 and last["optimizers"][0]["state"][0]["step"] == 2 + (7 - 2 * job.size) + 7


def test_a_layer_unfrozen_inside_a_window_stays_equal_and_is_resumed(job):
    assert not torch.equal(job.thawed[0][0]["0.weight"], network()[0].weight)
    for found in itertools.chain(*job.thawed):
        assert_same_weights(found, job.thawed[0][0])


def test_buffers_are_shared_after_a_window_without_a_loss(job):
    assert job.calibrated == [1] * job.size


def test_dropout_differs_between_ranks(job):
    assert len(set(job.dropout)) == job.size


def test_a_veto_or_an_overflow_on_one_rank_is_a_skip_on_all(job):
    assert job.skips == [([-1], [True, True, True, False], job.skips[0][2])] * job.size
    assert job.skips[0][2][-1] == 256


def test_a_bad_count_is_a_skip_on_all_and_a_bad_loss_is_traced_to_its_rank(job):
    for weight, error in job.spoiled:
        assert weight == [-1] and "Rank 1: The batch itself" in error and "Rank 0" not in error


def test_evaluation_and_forward_take_each_sequence_once(job):
    losses, tags = zip(*job.inference, strict=True)
    assert losses == (50,) * job.size
    assert sorted(map(int, itertools.chain(*tags))) == list(range(101))


def test_a_window_takes_three_messages_and_one_reduction_during_backward(job):
    assert job.collectives == [[[("all_gather", False)] * 3 + [("all_reduce", True)]] * 2] * job.size


def test_what_cannot_work_is_refused_by_name(job):
    for closure, wrapped, shapes, frozen, turns in job.refusals:
        assert "'d' where another yields 'g'" in turns or "'g' where another yields 'd'" in turns
        assert "train different parameters" in frozen
        assert "LBFGS" in closure and "plain module" in wrapped and "models differ" in shapes


def test_an_exception_on_one_node_ends_both_and_shows_itself(tmp_path):
    statuses, log = torchrun(tmp_path, "failure", 2, 1)
    assert all(statuses) and "KeyError: 'only on this rank'" in log and "step 1 on rank 1" in log
