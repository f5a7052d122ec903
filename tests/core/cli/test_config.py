"""Configs, and typing the values of `--set`."""

import enum
import os
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pytest
import tomli_w
import torch

from command import engine, refusal, weights, write_recipe
from hookloop import EngineError
from hookloop.cli._config import read, seconds
from hookloop.cli._options import Option, Text, options_of, plain, typed
from kit import assert_same_weights

CONFIG = """\
# Café
recipe = "tiny.py"
plugins = ["gradclip"]
seed = 3

[set]
lr = 1e-3
gradclip.norm = 2

[env]
GREETING = "grüß dich"
THREADS = 4
"""


class Colour(enum.Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (float, "1e-3", 0.001),
        (float, "2", 2.0),
        (int, "1e6", 1_000_000),
        (int, "9007199254740993", 2**53 + 1),
        (bool, "false", False),
        (bool, "True", True),
        (str, "007", "007"),
        (str, "none", "none"),
        (int | None, "None", None),
        (str | float, "0.5", 0.5),
        (bool | Literal["auto"], "auto", "auto"),
        (bool | Literal["auto"], "off", False),
        (Literal["none", "all"] | None, "none", "none"),
        (Literal["bfloat16", "float16"], "bf16", "bfloat16"),
        (Literal["bf16", "fp16"], "torch.float16", "fp16"),
        (int | float, "1e30", 1e30),
        (torch.dtype, "torch.float16", torch.float16),
        (torch.dtype | str, "bf16", torch.bfloat16),
        (torch.dtype | str, "auto", "auto"),
        (Colour, "red", Colour.RED),
        (Path, "/data/a b", Path("/data/a b")),
        (tuple[int, ...], "1,2", (1, 2)),
        (tuple[int, ...], "", ()),
        (tuple[float, int], "(0.9, 3)", (0.9, 3)),
        (list[str], '["a,b", "c"]', ["a,b", "c"]),
        (Sequence[str], "*.norm", ("*.norm",)),
        (int | dict[str, int], "{audio = 100}", {"audio": 100}),
        (dict[int, float], '{"1": 2}', {1: 2.0}),
        (Any, "3", 3),
        (Any, "3.0", 3.0),
        (Any, "true", True),
        (Any, "none", None),
        (Any, "adam", "adam"),
    ],
)
def test_a_value_is_typed_by_its_annotation_and_survives_the_config(kind, text, expected):
    value = typed("key", Text(text), Option(kind))
    again = typed("key", tomllib.loads(tomli_w.dumps({"key": plain(value)}))["key"], Option(kind))
    assert repr(value) == repr(again) == repr(expected)


@pytest.mark.parametrize(
    ("kind", "value"),
    [(int, "1.5"), (int, True), (int, "inf"), (float, "0,01"), (float, "nan"), (float, ""), (bool, "maybe"),
     (str, 3), (torch.dtype, "tensor"), (tuple[int, int], "1,2,3"), (list[int], "1,a"), (dict, "3")],
)  # fmt: skip
def test_a_value_of_another_type_is_refused(kind, value):
    with pytest.raises(EngineError, match=r"bad value .* for key: it takes"):
        typed("key", value, Option(kind))


def test_types_come_from_defaults_and_from_annotations_that_are_text():
    def recipe(a: "float", b: "Unimported" = 0.5, dropout=0, name="x", dtype="float32"):  # noqa: F821
        pass

    texts = {"a": "1", "b": "2", "dropout": "0.1", "name": "5", "dtype": "fp16"}
    values = [typed(key, Text(texts[key]), option) for key, option in options_of(recipe).items()]
    assert repr(values) == repr([1.0, 2.0, 0.1, "5", "float16"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("90", 90), ("0.5", 0.5), ("45s", 45), ("90m", 5400), ("3h30m", 12600), ("3h 30min", 12600),
     ("1.5 H", 5400), ("2d", 172800), ("1:30:00", 5400), ("100:00:00", 360000), ("30:15", 1815),
     ("1-02:03:04", 93784), ("1-12", 129600)],
)  # fmt: skip
def test_time_limits(text, expected):
    assert seconds(text) == expected


@pytest.mark.parametrize("text", ["", "0", "-5", "soon", "3h30", "1 30", "1:2:3:4", "nan"])
def test_a_time_limit_that_is_unclear_is_refused(text):
    with pytest.raises(EngineError, match="bad time limit"):
        seconds(text)


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    recipe = write_recipe(tmp_path / "Zoë's runs")
    path = recipe.with_name("my job.toml")
    path.write_text(CONFIG, encoding=encoding, newline=newline)
    config = read(path)
    assert (config.recipe, config.plugins, config.seed) == (str(recipe), ["gradclip"], 3)
    assert config.set == {"lr": 0.001, "gradclip.norm": 2}
    assert config.env == {"GREETING": "grüß dich", "THREADS": "4"}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_config_in_another_encoding_is_to_be_saved_as_utf_8(tmp_path, encoding):
    (tmp_path / "job.toml").write_text(CONFIG, encoding=encoding)
    assert "save it as UTF-8" in refusal("run", tmp_path / "job.toml")


def test_a_runs_config_keeps_a_path_that_is_not_utf_8_beside_text_that_is(tmp_path):
    code = "def recipe(who: str = ''):\n    assert who == 'Müller'\n    return base()"
    recipe = write_recipe(tmp_path / os.fsdecode(b"caf\xe9"), code)
    engine("run", recipe, "--set", "who=Müller", "--run-dir", tmp_path / "run")
    assert "changed setting" not in engine("run", tmp_path / "run", "--set", "epochs=3").stderr


def test_a_windows_path_finds_its_file(tmp_path):
    recipe = write_recipe(tmp_path / "recipes")
    (tmp_path / "job.toml").write_text("recipe = 'recipes\\tiny.py'")
    assert read(tmp_path / "job.toml").recipe == str(recipe)


def test_a_config_holds_what_the_flags_hold_and_flags_win(tmp_path):
    recipe = write_recipe(tmp_path / "é x")
    config = recipe.with_name("job.toml")
    config.write_text('run-dir = "a"\n' + CONFIG, encoding="utf-8")
    engine("run", config, "--set", "lr=0.5", "--seed", 0)
    engine(
        "run",
        recipe,
        "--plugin=gradclip",
        "--set=gradclip.norm=2",
        "--set=lr=.5",
        "--run-dir",
        tmp_path / "b",
    )
    assert_same_weights(weights(recipe.with_name("a")), weights(tmp_path / "b"))
    written = tomllib.loads((recipe.with_name("a") / "config.toml").read_text(encoding="utf-8"))
    assert written["set"] == {"lr": 0.5, "gradclip.norm": 2.0}
    assert (written["seed"], written["defaults"]["width"], written["env"]["THREADS"]) == (0, 8, "4")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('plugin = ["amp"]', "did you mean 'plugins'"),
        ("lr = 0.1", "under [set]"),
        ('plugins = "amp"', "a list of names"),
        ("seed = true", "whole number"),
        ("seed = -1", "whole number"),
        ("seed = 1\nseed 2", "line 2"),
        ('recipe = "C:\\Users\\a.py"', "single quotes"),
        ("[env]\nA = [1]", "A = [1]"),
        ('time_limit = "later"', "bad time limit"),
        ("seed =\xa01", r"'seed =\xa01'"),
        ('run_dir = "runs\\test"', "single quotes"),
        ('directory = "..\\new"', "single quotes"),
        pytest.param("seed = " + "[" * 5000 + "]" * 5000, "50 levels", id="deep lists"),
        pytest.param("[set]\n" + "a." * 2000 + "a = 1", "50 levels", id="deep keys"),
        pytest.param("seed = " + "9" * 5000, "2**63", id="digits"),
        pytest.param("seed = 0x" + "f" * 5000, "2**63", id="hex digits"),
        pytest.param("seed " + "x" * 5000, "line 1", id="long line"),
        ("\n", "empty"),
        (None, "No such file"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "job.toml").write_text(text, encoding="utf-8")
    error = refusal("run", tmp_path / "job.toml")
    assert message in error and "job.toml" in error
    assert len(error.replace(str(tmp_path), "")) < 250 and error.count("\n") == 1


def test_an_option_that_looks_like_a_misread_windows_path_gets_a_warning(tmp_path, caplog):
    (tmp_path / "job.toml").write_text('[set]\ndata = ["corpus\\train"]\nsep = "\\t"\nprompt = "Say:\\nit"')
    assert read(tmp_path / "job.toml").set["sep"] == "\t"
    assert [text.split()[0] for text in caplog.messages if "single quotes" in text] == ["data"]


@pytest.mark.parametrize(
    ("kind", "value", "limit"),
    [
        (int, Text("1e30"), "2**63"),
        (int | None, 10**30, "2**63"),
        (list[int], Text("1,-1e19"), "2**63"),
        (tuple[int, ...], Text("[" * 5000), "50 levels"),
        (Any, Text("[" * 60 + "]" * 60), "50 levels"),
        (dict, Text('{"a":' * 5000), "50 levels"),
        (float, Text("x" * 5000), "a number"),
    ],
    ids=range(7),
)
def test_a_value_beyond_the_limits_is_refused_in_a_short_line(kind, value, limit):
    with pytest.raises(EngineError, match="size") as caught:
        typed("size", value, Option(kind))
    assert limit in str(caught.value) and len(str(caught.value)) < 200


@pytest.mark.parametrize("choices", [("fp16", "bf16"), ("float16", "bfloat16"), ("half", "bf16")])
@pytest.mark.parametrize("text", ["fp16", "float16", "FP16", "torch.half"])
def test_any_name_of_a_dtype_finds_the_choice(choices, text):
    assert typed("dtype", Text(text), Option(Literal[choices] | None)) == choices[0]


@pytest.mark.slow
def test_env_is_set_before_torch_is_imported_and_accents_need_no_locale(tmp_path):
    write_recipe(tmp_path / "é", "raise SystemExit(40 + torch.get_num_threads())")
    config = 'recipe = "é/tiny.py"\n[env]\nOMP_NUM_THREADS = 1\nMKL_NUM_THREADS = 1\nWHO = "Zoë"'
    (tmp_path / "job.toml").write_text(config, encoding="utf-8")
    command = [sys.executable, "-m", "hookloop", "run", "job.toml"]
    env = os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "LC_ALL": "C", "PYTHONUTF8": "0"}
    assert subprocess.run(command, cwd=tmp_path, env=env, timeout=120).returncode == 41
