"""`engine run` and `engine plugins`, and what other packages build on."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import click
import pytest
import torch
from click.testing import CliRunner

from command import checkpoints, engine, json_lines, refusal, saved_step, weights, write_recipe
from hookloop import Engine
from hookloop._plugins import registry
from hookloop.cli import job_options, main
from kit import assert_same_weights

STOPS = """
@dataclass
class Pause:
    name = "pause"
    at: int = 3
    label: str = "unset"

    @hookimpl
    def report(self, run, event):
        if (event.kind, event.mode, run.global_train_step) == ("step", "train", self.at):
            print("paused", self.label)
            run.request_stop()

def recipe(lr: float = 0.01, width: int = 8):
    return base(lr, width, plugins=[Pause(label="mine")])
"""
SCALER = ("--plugin", "amp", "--set", "amp.dtype=float32", "--set", "amp.scaler=true")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a distribution of one module visible."""

    def install(module, code, entry_points):
        info = tmp_path / "site" / f"{module}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(entry_points)
        (info.parent / f"{module}.py").write_text(code)
        monkeypatch.syspath_prepend(info.parent)
        return info.parent

    return install


def test_a_run_equals_the_embedded_engine_and_fills_a_new_directory():
    recipe = write_recipe(".")
    engine("run", recipe, "--seed", 5, "--set", "lr=1e-1", "--set", "epochs=3")
    scope = {}
    exec(recipe.read_text(), scope)
    torch.manual_seed(5)
    expected = scope["base"](lr=0.1, epochs=3)
    history = Engine(expected, seed=5).train()
    (run_dir,) = Path("runs").iterdir()
    assert_same_weights(weights(run_dir), expected.model)
    epochs = [line for line in json_lines(run_dir / "metrics.jsonl") if line["kind"] == "epoch"]
    assert [line["dev/loss"] for line in epochs] == [line["dev/loss"] for line in history]
    engine("run", recipe)
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize("name", ["pack/named.py:other", "pack.named:other"])
def test_a_recipe_is_a_file_or_a_module_and_finds_its_neighbours(name):
    write_recipe("pack", "import near\ndef other(): return base(epochs=near.EPOCHS)", "named.py")
    Path("pack" if ".py" in name else ".", "near.py").write_text("EPOCHS = 1")
    engine("run", name, "--run-dir", "run")
    assert saved_step("run") == 5
    del sys.modules["near"]


def test_a_recipe_named_like_a_loaded_module_does_not_replace_it():
    engine("run", write_recipe(".", name="json.py"), "--run-dir", "run")
    assert saved_step("run") == 10 and hasattr(sys.modules["json"], "loads")


def test_set_reaches_keywords_tables_fields_and_checkpoints():
    code = "def recipe(sizes={'a': 1, 'b': 2}, **more):\n    print(sizes, more)\n    return base()"
    settings = ["sizes.b=3", "other=0.5", "max_updates=4", "checkpoints.every=1", "checkpoints.keep_last=9"]
    result = engine("run", write_recipe(".", code), "--run-dir=run", *(f"--set={each}" for each in settings))
    assert result.stdout == "{'a': 1, 'b': 3} {'other': 0.5}\n"
    assert len(checkpoints("run")) == saved_step("run") == 4


def test_a_table_stays_whole_when_the_run_goes_on():
    code = "def recipe(sizes={'a': 1, 'b': 2}, **more):\n    print(sizes, more)\n    return base()"
    flags = ["--run-dir=run", "--set=sizes={b = 3}", "--set=other={x = 1}"]
    first, again = engine("run", write_recipe(".", code), *flags), engine("run", "run")
    assert first.stdout == again.stdout == "{'b': 3} {'other': {'x': 1}}\n"
    assert engine("run", "run", "--set=sizes.c=4").stdout.startswith("{'b': 3, 'c': 4}")


def test_a_plugins_option_can_be_added_to_a_runs_config():
    engine("run", write_recipe(".", STOPS), "--run-dir=run")
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("\n[set]\n", "\n[set]\npause.at = 7\n"))
    engine("run", "run")
    assert saved_step("run") == 7


def test_set_reaches_a_listed_instance_and_keeps_its_other_options():
    result = engine("run", write_recipe(".", STOPS), "--set", "pause.at=2", "--run-dir", "run")
    assert result.stdout == "paused mine\n" and saved_step("run") == 2


def test_an_instance_that_hides_its_options_is_not_rebuilt_without_them():
    code = """
    class Shy:
        name = "shy"
        def __init__(self, a=1, b=2):
            self._both = a, b
    def recipe(): return base(plugins=[Shy(b=5)])
    """
    assert "does not keep b" in refusal("run", write_recipe(".", code), "--set", "shy.a=3")


def test_progress_is_on_unless_dropped():
    recipe = write_recipe(".")
    engine("run", recipe, "--run-dir", "on")
    quiet = engine("run", recipe, "--run-dir", "off", "--no-plugin", "progress")
    assert "complete" in json_lines("on/metrics.jsonl")[0]
    assert "complete" not in json_lines("off/metrics.jsonl")[0] and "dev/loss" in quiet.stderr


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("--plugin ampp", 2, "unknown plugin 'ampp'; did you mean 'amp'?"),
        ("--no-plugin progres", 2, "did you mean 'progress'?"),
        ("--plugin amp --no-plugin amp", 2, "both name 'amp'"),
        (
            "--plugin gradclip --set gradclip.nrom=1",
            2,
            "option 'nrom' for plugin gradclip; did you mean 'norm'?",
        ),
        ("--plugin gradclip --set gradclip.norm=-1", 2, "Error: gradclip: norm"),
        ("--set amp.dtype=bf16", 2, "add --plugin amp"),
        ("--set checkpoint.every=1", 2, "did you mean 'checkpoints'?"),
        ("--set checkpoints.every=0", 2, "every"),
        ("--set epoch=1", 2, "did you mean 'epochs'?"),
        ("--set epochs=0", 2, "epochs must be"),
        ("--set lr=fast", 2, "bad value 'fast' for lr: it takes a number"),
        ("--set on_nonfinite=stpo", 2, "did you mean 'stop'?"),
        ("--set model=big", 2, "give it in the recipe"),
        ("--set seed=1", 2, "--seed"),
        ("--set lr", 2, "KEY=VALUE"),
        (
            "--set zzz=1",
            2,
            "choose from accumulate, epochs, eval_every, lr, max_updates, monitor, monitor_mode, on_",
        ),
        ("--set optimizer=sgd", 2, "give it in the recipe"),
        ("--max-updates 3", 2, "--set max_updates=VALUE"),
        ("--plugins amp", 2, "--plugin"),
        ("--time-limit soon", 2, "bad time limit"),
        ("--device cuda:99", 1, "'cuda:99' is not available"),
    ],
)
def test_a_bad_setting_is_named_and_leaves_nothing(args, status, message):
    assert message in refusal("run", write_recipe("."), *args.split(), status=status)
    assert os.listdir() == ["tiny.py"]


@pytest.mark.parametrize(
    ("name", "code", "status", "message"),
    [
        ("tony.py", "", 2, "did you mean 'tiny.py'?"),
        ("no_such.module:recipe", "", 2, "neither a file nor a module"),
        ("tiny.py:recipes", "", 1, "did you mean 'recipe'?"),
        ("tiny.py", "def broken(:", 1, "syntax error in"),
        ("tiny.py", "import not_installed", 1, "No module named 'not_installed'"),
        ("tiny.py", "def recipe(): pass", 1, "must return a hookloop.Recipe, not NoneType"),
        ("tiny.py --set size=x", "def recipe(size=1): pass", 2, "it takes a number"),
        ("tiny.py", "def recipe(path): pass", 2, "--set path=VALUE"),
        (
            "tiny.py",
            "def recipe(): return base(train_data=iter(Batches(items(4), max_seqs=2)))",
            1,
            "epoch 2",
        ),
        ("tiny.py", "def step(model, batch): return model(batch['x'])", 1, "scalar"),
    ],
)
def test_a_bad_recipe_is_named(name, code, status, message):
    write_recipe(".", code)
    assert message in refusal("run", *name.split(), status=status)


def test_a_folder_or_another_kind_of_file_is_not_run_as_a_recipe():
    os.mkdir("runs")
    Path("job.yaml").write_text("lr: 0.1")
    assert "runs is a folder without a config.toml" in refusal("run", "runs")
    assert "job.yaml is neither a recipe (.py) nor a config" in refusal("run", "job.yaml")


def test_a_recipe_that_cannot_be_trained_leaves_nothing():
    assert "train_data" in refusal(
        "run", write_recipe(".", "def recipe(): return base(train_data=[])"), status=1
    )
    assert os.listdir() == ["tiny.py"]


def test_a_users_exception_keeps_its_traceback_and_gains_the_batch():
    recipe = write_recipe(".", "def step(model, batch): return batch['label']")
    error = engine("run", recipe, status=1).stderr
    assert re.findall(r'File "(.*)", line \d+, in (\w+)', error) == [(str(recipe.absolute()), "step")]
    assert "KeyError: 'label'" in error and "epoch 1" in error and "float32[4, " in error and "'seq" in error


def test_a_plugin_that_fails_to_import_spoils_only_itself(install):
    install("cracked", "import missing_thing", "[hookloop]\ncracked = cracked:Plugin")
    assert re.search(r"cracked +cracked:Plugin from cracked 1.0", engine("plugins").stdout)
    assert "missing_thing" in refusal("run", write_recipe("."), "--plugin", "cracked", status=1)
    engine("run", "tiny.py")


@pytest.mark.parametrize("again", [["--run-dir", "../run"], ["../run/config.toml"], ["../run"]])
def test_a_run_goes_on_with_its_own_settings_from_anywhere(again, monkeypatch):
    flags = [write_recipe(".", STOPS), *SCALER, "--set", "width=4", "--seed", 2]
    engine("run", *flags, "--run-dir", "whole", "--no-plugin", "pause")
    engine("run", *flags, "--run-dir", "run")
    assert saved_step("run") == 3
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    assert "changed" not in engine("run", *again).stderr
    assert_same_weights(weights("../run"), weights("../whole"))
    assert not os.listdir()


def test_a_copy_of_a_runs_config_starts_an_equal_run_where_the_command_is_given(monkeypatch):
    engine("run", write_recipe("."), "--set", "lr=0.2", "--run-dir", "run")
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    engine("run", shutil.copy("../run/config.toml", "."))
    assert_same_weights(weights(next(Path("runs").iterdir())), weights("../run"))


def test_the_demo_never_starts_over_another_run():
    engine("run", write_recipe("."), "--run-dir", "run")
    os.remove("run/config.toml")
    assert "name its recipe" in refusal("run", "--run-dir", "run")


def test_only_a_run_without_a_recipe_is_the_demo_and_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    engine("run", write_recipe("."), "--run-dir", "run")
    log = engine("run", "--run-dir=~/run").stderr  # a shell leaves this tilde alone
    assert "finished" in log and "demo:" not in log
    assert "this is the demo" in engine("run", "--run-dir", "rnu", "--set", "zzz=1", status=2).stderr


def test_a_hand_written_config_in_the_run_directory_is_kept():
    write_recipe(".")
    Path("config.toml").write_text(mine := '# Mine\nrecipe = "tiny.py"\nrun_dir = "."')
    engine("run", "config.toml")
    assert [path.read_text() for path in Path().glob("config.*.toml")] == [mine]


def test_changed_settings_are_reported_and_a_new_rate_takes_effect():
    recipe = write_recipe(".", STOPS)
    engine("run", recipe, "--plugin", "gradclip", "--run-dir", "run")
    write_recipe(".", STOPS.replace("mine", "edited"))
    log = engine("run", "--run-dir", "run", "--set", "gradclip.value=3", "--set", "lr=0.5").stderr
    assert "pause.label was 'mine' and is now 'edited'" in log and "lr was 0.01 and is now 0.5" in log
    assert re.search(r"gradclip.value was .* and is now 3.0", log)
    assert [line["lr"] for line in json_lines("run/metrics.jsonl")[2:4]] == [0.01, 0.5]


def test_a_finished_run_is_left_alone_until_epochs_is_raised():
    engine("run", write_recipe("."), "--run-dir", "run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    assert "finished" in engine("run", "--run-dir", "run", "--set", "lr=1").stderr
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == before
    log = engine("run", "--run-dir", "run", "--set", "epochs=3").stderr
    assert saved_step("run") == 15 and re.findall(r"warning: (.*);|changed setting", log) == [
        "epochs changed from 2 to 3"
    ]


def test_saved_state_needs_its_plugin_or_no_plugin():
    recipe = write_recipe(".", STOPS)
    engine("run", recipe, *SCALER, "--run-dir", "run")
    config = Path("run/config.toml").read_text()
    assert "amp" in refusal("run", recipe, "--run-dir", "run", status=1)
    assert Path("run/config.toml").read_text() == config
    engine("run", "--run-dir", "run", "--no-plugin", "amp")
    assert saved_step("run") == 10 and tomllib.loads(Path("run/config.toml").read_text())["set"] == {}


def test_no_plugin_may_name_what_the_recipe_no_longer_lists():
    engine("run", write_recipe(".", STOPS), "--run-dir", "run")
    for _ in range(2):
        engine("run", write_recipe("."), "--run-dir", "run", "--no-plugin", "pause")
    assert saved_step("run") == 10


def test_dry_run_describes_the_run_and_writes_nothing():
    code = """
    from hookloop import PiecewiseLinear
    def recipe():
        data = Batches(items(20), max_seqs=4, max_len=5, order="sorted")
        return base(train_data=data, schedule=PiecewiseLinear({0: 0.5, 1: 1, 2: 0}))
    """
    recipe = write_recipe(".", code)
    flags = [*SCALER, "--plugin", "gradclip", "--dry-run", "--run-dir", "run"]
    result = engine("run", recipe, *flags)
    text = " ".join(result.stdout.split())
    assert "warning" not in result.stderr and "epoch 1/1" not in result.stderr
    assert "parameters 59 " in text and "4 batches, 4 updates" in text
    assert "16 sequences in 4 batches, 0.0% padding, 4 filtered" in text
    assert re.findall(r"\d (0\.\d+) #", text) == [
        "0.005",
        "0.00625",
        "0.0075",
        "0.00875",
        "0.01",
        "0.0075",
        "0.005",
        "0.0025",
    ]
    assert "backward amp Stage.UNSCALE amp Stage.CLIP_NORM gradclip optimizer_step (default)" in text
    assert re.search(r"number 4 of 4: .*float32\[4, 5, 3\].* trial loss \d", text)
    assert os.listdir() == ["tiny.py"]


def test_dry_run_keeps_its_trial_out_of_a_loggers_files():
    flags = ["--plugin", "tensorboard", "--set", "tensorboard.log_dir=curves", "--dry-run"]
    assert "progress, tensorboard" in engine("run", write_recipe("."), *flags).stdout
    assert os.listdir() == ["tiny.py"]


def test_dry_run_scans_other_data_plays_a_scheduler_and_fails_with_the_trial():
    code = """
    def recipe():
        def step(model, batch):
            assert len(batch) < 9, "too large"
            return model(batch).sum()
        halve = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        data = [torch.ones(size, 3) for size in (2, 9, 4)]
        return base(lr=1, step=step, train_data=data, eval_data=None, epochs=1, lr_scheduler=halve)
    """
    result = engine("run", write_recipe(".", code), "--dry-run", status=1)
    assert re.findall(r"([\d.]+) +#", result.stdout) == ["1", "0.5", "0.25"]
    assert "number 2 of 3" in result.stdout and "too large" in result.stderr


def test_trace_shows_order_and_time_and_changes_nothing():
    code = """
    class Slow:
        name = "slow"
        @hookimpl(wrapper=True)
        def backward(self):
            result = yield
            time.sleep(0.01)
            return result
    def recipe(): return base(plugins=[Slow()])
    """
    flags = [write_recipe(".", code), *SCALER, "--plugin", "gradclip", "--no-plugin", "progress"]
    log = engine("run", *flags, "--trace", "--run-dir", "traced").stderr
    rows = {
        " ".join(row[0].split()): row[1:] for row in re.findall(r"(?m)^(.*?) +(\d+) +([\d.]+) +[\d.]+$", log)
    }
    order = [
        "setup amp",
        "backward (wrapper) slow",
        "backward amp",
        "Stage.UNSCALE amp",
        "Stage.CLIP_NORM gradclip",
    ]
    assert [name for name in rows if name in order] == order
    calls, milliseconds = rows["backward (wrapper) slow"]
    assert int(calls) == 10 and float(milliseconds) >= 100
    engine("run", *flags, "--run-dir", "plain")
    assert_same_weights(weights("traced"), weights("plain"))


def test_plugins_shows_a_plugins_options():
    text = " ".join(engine("plugins", "progress").stdout.split())
    assert "interval = 10.0 Seconds between log lines" in text and "[only from Python]" in text
    assert "did you mean 'gradclip'?" in refusal("plugins", "gradclp")
    assert "did you mean 'plugins'?" in refusal("plugin")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "shown"), [("--help", "heavy"), ("plugins", "amp"), ("run --help", "--trace")]
)
def test_help_and_the_list_of_plugins_never_import_torch(install, args, shown):
    site = install("heavy", "import torch", "[hookloop.commands]\nheavy = heavy:command")
    (site / "torch.py").write_text("raise SystemExit('torch was imported')")
    command = [sys.executable, "-m", "hookloop", *args.split()]
    env = os.environ | {"PYTHONPATH": str(site)}
    assert shown in subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def test_another_packages_command_gets_fresh_seeded_recipes(install):
    code = "import click\nfrom hookloop.cli import job_options\n"
    code += "@click.command()\n@job_options\ndef twice(job):\n    global built\n"
    code += "    built = job.seed, job.device, job.recipe(), job.recipe()"
    install("twice", code, "[hookloop.commands]\ntwice = twice:twice")
    engine(
        "twice", write_recipe("."), "--seed=4", "--device=cpu", "--plugin=gradclip", "--set=gradclip.norm=3"
    )
    seed, device, first, second = sys.modules["twice"].built
    assert (seed, device) == (4, "cpu") and first.model is not second.model
    assert_same_weights(first.model, second.model)
    assert [plugin.name for plugin in first.plugins] == ["gradclip", "progress"]
    assert first.plugins[0].norm == 3 and first.plugins[0] is not second.plugins[0]


@pytest.mark.parametrize(("flags", "live"), [([], True), (["--set", "progress.live=false"], False)])
def test_a_terminal_gets_the_live_bar_unless_told_otherwise(flags, live, monkeypatch):
    @click.command()
    @job_options
    def show(job):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        print(job.recipe().plugins[0].live)

    monkeypatch.setattr(sys, "path", list(sys.path))
    assert CliRunner().invoke(show, [str(write_recipe(".")), *flags]).stdout == f"{live}\n"


def test_a_given_seed_reaches_the_recipes_own_and_is_kept():
    recipe = write_recipe(".", "def recipe(seed: int = 42):\n    print(seed)\n    return base()")

    def seeds(*flags):
        own = int(engine("run", *flags).stdout)
        (settings,) = (run["settings"] for run in json.loads(engine("runs", "run", "--json").stdout))
        return own, settings["seed"], settings.get("recipe.seed")

    assert seeds(recipe, "--run-dir=run") == (42, 0, 42)
    assert seeds("run", "--set=epochs=3", "--seed=0") == (42, 0, 42)
    assert seeds("run", "--set=epochs=4", "--seed=3") == (3, 3, None)
    assert seeds("run", "--set=epochs=5") == (3, 3, None)
    assert seeds("run", "--set=epochs=6", "--seed=4", "--set=seed=5") == (5, 4, 5)


def test_trace_has_rows_for_the_engines_own_work():
    recipe = write_recipe(".", "def recipe(): return base(score=lambda rows: {'rows': len(rows)})")
    rows = dict(re.findall(r"(?m)^([a-z ]+?) +\(\w+\) +(\d+) ", engine("run", recipe, "--trace").stderr))
    assert [rows[place] for place in ("evaluation", "scoring", "saving")] == ["2"] * 3
    assert int(rows["loading data"]) >= 10


def test_a_plugin_that_the_models_package_brings_can_be_set_and_turned_off(install):
    code = "import dataclasses, torch\nclass Layer(torch.nn.Linear): ...\n"
    code += "@dataclasses.dataclass\nclass Guide:\n    name = 'guide'\n    level: int = 1"
    install("zoo", code, "[hookloop]\nguide = zoo:Guide\n[hookloop.models]\nzoo = zoo:Guide")
    recipe = write_recipe(".", "import zoo\ndef recipe(): return base(model=zoo.Layer(3, 3))")

    def level(*flags):
        log = engine("run", *flags).stderr
        return json_lines("run/starts.jsonl")[-2]["settings"].get("guide.level"), log.count("guide is on")

    with mock.patch.object(registry, "_model_plugins", registry._model_plugins.__wrapped__):
        assert level(recipe, "--run-dir=run", "--set=guide.level=2") == (2, 1)
        assert level("run", "--set=epochs=3") == (2, 1)
        assert level("run", "--set=epochs=4", "--no-plugin=guide") == (None, 0)
        assert level("run", "--set=epochs=5") == (None, 0)
        assert "guide" not in engine("eval", "run").stderr


def test_only_two_files_of_the_command_import_the_cores_private_modules():
    folder = Path(sys.modules[main.callback.__module__].__file__).parent
    private = re.compile(r"from \.\._|from \.\. import .*\b_|hookloop\._(?!demo)")
    importing = {path.name for path in folder.glob("*.py") if private.search(path.read_text("utf-8"))}
    assert importing == {"_core.py", "_core_torch.py"}
