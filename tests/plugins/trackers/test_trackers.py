"""wandb and mlflow, which promise the same, on their offline and local stores."""

import os
import random
import shutil
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
from torch import nn

from command import checkpoints, engine, json_lines, write_recipe
from hookloop import Engine, Recipe, hookimpl
from hookloop.testing import check_plugin
from hookloop.testing._results import NAMES
from hookloop_mlflow import MLflow
from kit import Events, Interrupt, descent
from tests.plugins.trackers.stores import MLflowStore, WandbStore

pytestmark = pytest.mark.slow

LOCAL = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
DATA = {"eval_data": [torch.ones(1)], "epochs": 2}


@pytest.fixture(scope="module", autouse=True)
def local_only():
    with mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            del os.environ[name]
        os.environ.update(LOCAL)
        yield


@pytest.fixture(params=[WandbStore, MLflowStore], ids=lambda store: store.name)
def store(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    yield request.param(tmp_path)
    if request.param is WandbStore and "wandb" in sys.modules:
        sys.modules["wandb"].teardown()  # its helper process, and the settings that it has read


only_mlflow = pytest.mark.parametrize("store", [MLflowStore], ids=["mlflow"], indirect=True)


def test_a_resume_continues_the_run_and_each_point_is_there_once(store, accelerator, tmp_path, capfd):
    def train(*plugins, **fields):
        recipe = descent([1, 2, 3], **DATA | fields).run.recipe
        plugins = [store.plugin(every=2, upload=True), *plugins]
        made = Engine(recipe, plugins=plugins, device=accelerator, run_dir=tmp_path / "é run")
        made.train()
        made.evaluate([torch.ones(1)])
        (run,) = store.runs()
        return run

    def step(model, batch):
        streams.update([random.getstate()] * model.training)
        return model(batch)

    streams = set()
    run = train(Interrupt(3), epochs=5, step=step)  # with its evaluation owing
    assert (run.name, run.outcome, run.settings["epochs"]) == ("é run", "stopped", "5")
    assert len(streams) == 1
    run = train()
    assert (run.outcome, run.settings["epochs"], run.settings[f"{store.name}.every"]) == ("done", "2", "2")
    assert run.curves["loss"] == [(1, 0), (3, -9), (5, -14)]
    assert run.curves["dev/loss"] == [(3, -6), (6, -12)] and run.curves["epoch"] == [(3, 1), (6, 2)]
    assert run.curves.keys() == {"loss", "lr", "dev/loss", "train/loss", "epoch"}
    last = checkpoints(tmp_path / "é run")[-1]
    assert run.checkpoint == str(last) and last.name in run.uploads
    assert train() == run
    printed = capfd.readouterr()
    assert not printed.out and "wandb" not in printed.err  # MLflow logs that it makes its tables


def test_turns_odd_names_and_a_failure(store):
    class Veto:
        name = "veto"

        @hookimpl(wrapper=True)
        def backward(self, step):
            step.skip("not now", when=step.turn == "d")
            return (yield)

    def step(model, batch):
        yield "d", model["d"]
        yield "g", {"loss": model["g"], "语 (%)": 1 / batch, "..//nan": float("nan")}

    model = nn.ParameterDict({name: torch.zeros(()) for name in "dg"})
    optimizers = {name: torch.optim.SGD([weight], 1.0) for name, weight in model.items()}
    recipe = Recipe(model=model, step=step, optimizer=optimizers, train_data=[1, 1, 1, 1, 0])
    with pytest.raises(ZeroDivisionError):
        Engine(recipe, plugins=[store.plugin(every=2), Veto()], device="cpu").train()
    (run,) = store.runs()
    assert run.outcome == "failed" and run.curves["g/loss"] == [(1, 0), (3, -2)]
    assert run.curves["g/语 (%)" if store.name == "wandb" else "g/语 ___"] == [(1, 1), (3, 1)]


def test_a_tracker_that_fails_warns_once_and_is_tried_again(store, tmp_path, caplog):
    def train(epochs):
        return descent(
            [1, 2], [store.plugin()], run_dir=tmp_path / "run", **DATA | {"epochs": epochs}
        ).train()

    train(1)
    with mock.patch(store.sender, side_effect=ConnectionError("no route")):
        assert len(train(2)) == 2
    assert caplog.text.count("ConnectionError: no route") == 1
    train(3)
    (run,) = store.runs()
    # W&B's client keeps what it cannot send yet, so only a refusal of its own comes this far.
    assert [step for step, _ in run.curves["loss"]] == [1, 2, *[3, 4] * (store.name == "mlflow"), 5, 6]


@only_mlflow
def test_metrics_outlast_a_failure_within_one_start(store, caplog):
    from mlflow import MlflowClient

    def log_batch(client, *args, **options):
        if "metrics" in options and failures:
            raise ConnectionError(failures.pop())
        return real(client, *args, **options)

    real, failures = MlflowClient.log_batch, ["no route to https://me:hunter2@host"]
    with mock.patch.object(MlflowClient, "log_batch", log_batch):
        descent([1, 2, 3], [MLflow()]).train()
    (run,) = store.runs()
    assert [step for step, _ in run.curves["loss"]] == [1, 2, 3] and run.outcome == "done"
    assert "https://me:<secret>@host" in caplog.text


def test_a_branch_is_a_run_of_its_own_and_no_tracker_learns_a_secret(store, tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, "def recipe(hf_token=''): return base()")
    flags = [f"--plugin={store.name}", f"--set={store.name}.run_name=first", "--set=hf_token=made-up-4711"]
    monkeypatch.setattr(sys, "argv", ["engine", "run", *flags])
    engine("run", recipe, *flags, "--run-dir=main")
    engine("run", "--from=main", "--run-dir=branch", "--set=epochs=3")
    runs = {run.name: run for run in store.runs()}
    assert {name: run.curves["epoch"] for name, run in runs.items()} == {
        "first": [(5, 1), (10, 2)],
        "branch": [(15, 3)],
    }
    holders = {
        path.name for path in tmp_path.rglob("*") if path.is_file() and b"made-up" in path.read_bytes()
    }
    assert holders == {"config.toml"} and runs["first"].settings["hf_token"] == "<secret>"


def test_a_tracker_that_cannot_start_does_not_end_training(store, caplog):
    options = {"project": "no/slash"} if store.name == "wandb" else {"tracking_uri": "nonsense://store"}
    assert len(descent([1], [store.plugin(**options)], **DATA).train()) == 2
    assert caplog.text.count("training goes on") == 1


@pytest.mark.parametrize("store", [WandbStore], ids=["wandb"], indirect=True)
def test_a_programs_own_wandb_run_is_left_alone(store):
    import wandb

    with wandb.init(name="own") as own:
        descent([1], [store.plugin(run_name="ours")]).train()
        assert wandb.run is own
        own.log({"after": 1, "global_train_step": 0})
    assert {run.name: "loss" in run.curves for run in store.runs()} == {"own": False, "ours": True}


@only_mlflow
def test_a_store_that_does_not_answer_is_given_up(store, caplog):
    released = threading.Event()
    with mock.patch("mlflow.MlflowClient.__init__", side_effect=lambda uri: released.wait(60) and 1 / 0):
        descent([1, 2], [MLflow(timeout=0.2), events := Events()]).train()
        released.set()
    assert len(events.windows) == 2 and caplog.text.count("no answer in 0.2 s") == 1


@only_mlflow
def test_a_run_that_the_store_lacks_begins_anew(store, tmp_path, caplog):
    assert store.runs() == []
    other = shutil.copy(tmp_path / "mlflow.db", tmp_path / "other.db")
    descent([1], [MLflow(tracking_uri=f"sqlite:///{other}")], run_dir=tmp_path / "run").train()
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    descent([1], [MLflow(tracking_uri=uri)], run_dir=tmp_path / "run", epochs=2).train()
    (run,) = store.runs()
    assert run.curves["loss"] == [(2, -1)] and "a new one begins" in caplog.text


def test_only_rank_0_of_a_real_run_is_tracked(store, tmp_path):
    flags = [write_recipe(tmp_path), "--device=cpu", f"--plugin={store.name}", "--set=lr=0.02"]
    engine("run", *flags, "--dry-run")
    launch = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    command = [sys.executable, "-m", *launch, "--local-addr=127.0.0.1", "-m", "hookloop", "run", *flags]
    done = subprocess.run([*command, "--run-dir=run"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    engine("eval", "run")
    (run,) = store.runs()
    steps = [line for line in json_lines("run/metrics.jsonl") if line["kind"] == "step"]
    assert run.curves["loss"] == [(line["step"], line["loss"]) for line in steps]
    assert (run.settings["lr"], run.settings["world_size"]) == ("0.02", "2")


@pytest.mark.parametrize("kind", [WandbStore.plugin, MLflow])
@pytest.mark.parametrize("options", [{"every": 0}, {"every": 1.5}, {"upload": "no"}, {"run_name": 3}])
def test_a_bad_option_is_named(kind, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        kind(**options)


def test_it_passes_the_kits_check_of_turns(store):
    assert check_plugin(store.plugin, skip=set(NAMES) - {"turns"}) == {}
