"""Keeping secrets out of logs, records, checkpoints and trackers. docs/config.md gives users the rules."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<secret>"

_SHORTEST = 8  # a shorter value would be found in ordinary text, so it is hidden only beside its name
_ALWAYS = r"password|passwd|passphrase|secret|credentials?|authorization|apikey"
_KEYS = r"api|access|account|app|auth|client|encryption|licen[cs]e|master|private|secret|signing|ssh|wandb"
_VOCABULARY = (
    r"audio|blank|bos|cls|delimiter|end|eos|eot|first|image|lang|language|last|mask|pad|padding|per|sep|"
    r"separator|sos|space|special|start|stop|task|unk|unknown|video"
)
_SECRET_NAME = re.compile(rf"(?:.*_)?(?:{_ALWAYS}|(?:{_KEYS})_key)")
_TOKEN_NAME = re.compile(rf"(?!(?:.*_)?(?:{_VOCABULARY})_token$)(?:.*_)?token")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)(?!\d+[/\s])\S+(?=@)")

_NAME = rf"(?<![\w-])(?P<name>[\w-]*?(?:{_ALWAYS}|key|token))"
_STRING = r"""[rbu]?(?P<quote>["']{3}|["'](?!["']))(?P<value>.+?)(?P=quote)"""
_QUOTED = re.compile(  # name = "x", name: str = "x", "name": "x" and environ["NAME"] = "x"
    rf"""{_NAME}["']?\]?(?: *: *[\w |\[\]]+=| *[=:])[\s(]*{_STRING}""",
    re.IGNORECASE,
)
_FALLBACK = re.compile(  # environ.get("NAME", "x"), getenv("NAME", default="x") and the like
    rf"""(?:get|getenv|putenv|setdefault)\(\s*["']{_NAME}["'],\s*(?:default *= *)?{_STRING}""", re.IGNORECASE
)
_BARE = re.compile(rf"""{_NAME} *= *(?P<value>[^\s"'&]+)""", re.IGNORECASE)


def is_secret(name: str, value: object) -> bool:
    """Whether the name of a setting or of an environment variable makes its value a secret."""
    kind = _kind_of(name)
    if kind == "token":  # such as <|im_start|> or [NOISE]
        return isinstance(value, str) and not re.fullmatch(r"|none|[<\[].*[>\]]", value)
    return kind == "secret" and not isinstance(value, bool) and value not in (None, "", "none")


@functools.lru_cache(maxsize=4096)
def _kind_of(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    return "secret" if _SECRET_NAME.fullmatch(words) else "token" if _TOKEN_NAME.fullmatch(words) else None


class Redactor:
    """Hides the secrets of the environment, and those among the settings that it has been shown."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def learn(self, value: Any, name: str = "") -> None:
        """Note the secrets in a setting, or in a mapping of settings, to hide them wherever they appear."""
        if isinstance(value, Mapping):
            for key, item in value.items():
                self.learn(item, name if _kind_of(name) == "secret" else str(key))
        elif isinstance(value, list | tuple):
            for item in value:
                self.learn(item, name)
        elif isinstance(value, str | int) and is_secret(name, value):
            self._known.add(str(value))

    def value(self, value: Any, name: str = "") -> Any:
        """A setting, or a mapping of settings, with its secrets hidden."""
        if isinstance(value, Mapping):
            whole = _kind_of(name) == "secret"
            return {key: self.value(item, name if whole else str(key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, name) for item in value]
        if is_secret(name, value):
            return HIDDEN
        return self.text(value) if isinstance(value, str) else value

    def text(self, text: str) -> str:
        """A message, or a word of a command line, with its secrets hidden."""
        return _BARE.sub(_hide_value, self.source(text))

    def source(self, text: str) -> str:
        """The same for Python source, in which a value that is not in quotes is a variable."""
        known = self._known | {value for name, value in os.environ.items() if is_secret(name, value)}
        for secret in sorted((each for each in known if len(each) >= _SHORTEST), key=len, reverse=True):
            text = text.replace(secret, HIDDEN).replace(repr(secret)[1:-1], HIDDEN)
        text = _URL_PASSWORD.sub(rf"\1{HIDDEN}", text)
        return _QUOTED.sub(_hide_value, _FALLBACK.sub(_hide_value, text))


def _hide_value(match: re.Match[str]) -> str:
    if not is_secret(match["name"], match["value"]):
        return match[0]
    start, end = (place - match.start() for place in match.span("value"))
    return match[0][:start] + HIDDEN + match[0][end:]


def redacted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with their secrets hidden, also where one is repeated under another name."""
    redactor = Redactor()
    redactor.learn(settings)
    return redactor.value(settings)  # type: ignore[no-any-return]
