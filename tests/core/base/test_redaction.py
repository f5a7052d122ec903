"""What counts as a secret, and that none is left in what a run writes."""

import stat
import tomllib
from pathlib import Path

import pytest

from command import engine, refusal, write_recipe
from hookloop._base.redaction import Redactor, is_secret, redacted
from hookloop.cli._console import secrets


@pytest.mark.parametrize(
    "name",
    [
        "token",
        "hf_token",
        "HUGGING_FACE_HUB_TOKEN",
        "use_auth_token",
        "hub.token",
        "api_key",
        "apiKey",
        "APIKEY",
        "x-api-key",
        "password",
        "db_passwd",
        "client_secret",
        "AWS_SECRET_ACCESS_KEY",
        "credentials",
        "Authorization",
    ],
)
def test_a_name_that_says_so_makes_a_secret(name):
    assert is_secret(name, "abc") and not any(is_secret(name, each) for each in ("", None, True))


@pytest.mark.parametrize(
    "name",
    [
        "pad_token",
        "blank_token",
        "eos_token",
        "decoder_start_token",
        "length_key",
        "sort_key",
        "key",
        "max_tokens",
        "tokenizer",
        "token_type",
        "HF_TOKEN_PATH",
        "PWD",
        "monkey",
        "secretary",
    ],
)
def test_other_names_do_not(name):
    assert not is_secret(name, "abcdefghijk")


def test_a_secret_is_hidden_under_any_name_and_at_any_depth(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "from-the-shell")
    monkeypatch.setenv("SHORT_TOKEN", "1")
    settings = {
        "hub": {"token": "abcdefgh", "repo": "me/abcdefgh"},
        "headers": ["Bearer from-the-shell", "1"],
        "db": "postgresql://me:p@ss/w0rd@host:5432/db",
        "url": "http://host:8080/me@home?access_token=xyz&page=2",
        "noise_token": "[NOISE]",
        "credentials": {"user": "me", "pin": 1234},
    }
    assert redacted(settings) == {
        "hub": {"token": "<secret>", "repo": "me/<secret>"},
        "headers": ["Bearer <secret>", "1"],
        "db": "postgresql://me:<secret>@host:5432/db",
        "url": "http://host:8080/me@home?access_token=<secret>&page=2",
        "noise_token": "[NOISE]",
        "credentials": {"user": "<secret>", "pin": "<secret>"},
    }


@pytest.mark.parametrize(
    "line",
    [
        'HF_TOKEN = "%s"',
        'PASSWORD = (\n    r"""%s"""\n)',
        'LOGIN = os.environ.get("HF_TOKEN", "%s"), os.getenv("HF_TOKEN", ""), get("pad_token", "_")',
        'os.environ.setdefault("WANDB_API_KEY", "%s")',
        "def recipe(lr=1, api_key: str | None = '%s', pad_token='_'):",
        'os.environ["WANDB_API_KEY"] = "%s"',
        'login(token=token, **{"password": "%s"})',
    ],
)
def test_a_literal_in_source_code_is_hidden_and_the_rest_stays(line):
    assert Redactor().source(line % "abc") == line % "<secret>"


RECIPE = """
def recipe(
    hf_token: str = os.environ.get("HF_TOKEN", ""),
    password: str = "hush-default",
    source: str = "",
    headers: dict = {},
):
    assert password.startswith("hush"), f"wrong: {password}"
    return base()
"""


def holders(*logs):
    files = {path.name: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    return {name for name, data in (files | {"the log": "".join(logs).encode()}).items() if b"hush" in data}


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "hush-environment")
    return write_recipe(".", RECIPE.replace('"hush")', '("hu" + "sh"))'))


def test_a_default_is_kept_nowhere(recipe):
    logs = [engine("run", recipe, "--run-dir=run").stderr, engine("run", "run", "--set=epochs=3").stderr]
    assert holders(*logs, engine("runs", "run", "--json").stdout) == set()
    assert "changed setting" not in logs[1]
    assert Path("run/config.toml").stat().st_mode == Path("run/log.txt").stat().st_mode


def test_what_was_given_is_kept_only_in_a_config_that_its_owner_alone_can_read(recipe):
    flags = [
        "--set=password=hush",
        "--set=hf_token=a hush",
        "--set=source=s3://me:hush@bucket",
        '--set=headers={api_key = "hush"}',
    ]
    logs = [engine("run", recipe, "--run-dir=run", *flags).stderr]
    logs += [engine("run", "run", "--set=epochs=3", "--set", "password=hush, it's new").stderr]
    logs += [engine("run", "run", "--set=epochs=4", "--set=password=no-hush-at-first", status=1).stderr]
    assert holders(*logs, engine("runs", "run", "--json").stdout) == {"config.toml"}
    assert "changed setting: the secret in password" in logs[1] and "wrong: <secret>" in logs[2]
    assert stat.S_IMODE(Path("run/config.toml").stat().st_mode) == 0o600
    assert tomllib.loads(Path("run/config.toml").read_text())["set"]["source"] == "s3://me:hush@bucket"


def test_a_changed_variable_is_named_without_any_value(recipe):
    logs = []
    for epochs in (1, 2):
        env = f'[env]\nWANDB_API_KEY = "hush"\nOTHER = "hush {epochs}"'
        Path("job.toml").write_text(f'recipe = "tiny.py"\nrun_dir = "run"\n[set]\nepochs = {epochs}\n{env}')
        logs.append(engine("run", "job.toml").stderr)
    assert holders(*logs) == {"config.toml"} and "changed setting: OTHER under [env]" in logs[1]


def test_a_config_that_cannot_be_read_is_not_quoted_with_its_secret(recipe):
    Path("job.toml").write_text("[set]\nhf_token = hush")
    assert "hush" not in refusal("run", "job.toml")


def test_a_secret_under_a_plain_name_stays_one_when_its_variable_has_gone(recipe, monkeypatch):
    logs = [engine("run", recipe, "--run-dir=run", "--set=source=hush-environment").stderr]
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(secrets, "_known", set())  # as in a new process
    logs.append(engine("run", "run", "--set=epochs=3").stderr)
    assert holders(*logs) == {"config.toml"} and stat.S_IMODE(Path("run/config.toml").stat().st_mode) == 0o600
