"""The group of commands, and the exit status."""

from __future__ import annotations

import contextlib
import pkgutil
import signal
import sys
from typing import Any

import click

from . import _console
from ._core import EngineError, registry, suggest

_GROUP = "hookloop.commands"
_BUILT_IN = {
    "run": "hookloop.cli._train:run",
    "eval": "hookloop.cli._trained:evaluate",
    "forward": "hookloop.cli._trained:forward",
    "export": "hookloop.cli._trained:export",
    "runs": "hookloop.cli._runs:runs",
    "plugins": "hookloop.cli._listing:plugins",
    "check": "hookloop.testing._commands:check",
    "new-plugin": "hookloop.testing._commands:new_plugin",
}


class _Commands(click.Group):
    """The group of all commands. It imports only the one that is asked for."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["hookloop.arguments"] = list(args)  # for a run's record
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_BUILT_IN | registry.installed(_GROUP))

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in _BUILT_IN:
            command = pkgutil.resolve_name(_BUILT_IN[name])
        elif name in registry.installed(_GROUP):
            command = registry.load(name, _GROUP)
        elif ctx.resilient_parsing or name.startswith("-"):
            return None
        else:
            ctx.fail(f"unknown command {name!r}{suggest(name, self.list_commands(ctx))}")
        if not isinstance(command, click.Command):
            raise EngineError(f"the entry point {name!r} in {_GROUP} is not a click command")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, self._summary(ctx, name)) for name in self.list_commands(ctx)])

    def _summary(self, ctx: click.Context, name: str) -> str:
        # Another package's command may be broken, or may import torch. Help stays instant regardless.
        loaded = sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        try:
            with contextlib.suppress(EngineError, ImportError):
                if command := self.get_command(ctx, name):
                    return command.get_short_help_str(limit=80)
            return f"See `engine {name} --help`."
        finally:
            if loaded is None:
                del sys.modules["torch"]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _console.logging_to_stderr():
                return super().invoke(ctx)
        except click.NoSuchOption as error:
            _point_to_set(error)
            raise
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        except Exception as error:
            _console.show(error)
            sys.last_value = error  # as for an uncaught one, so that no exit handler waits for other ranks
            ctx.exit(2 if isinstance(error, _console.BadSetting) else 1)


def _point_to_set(error: click.NoSuchOption) -> None:
    """Answer `--lr 0.1`, which other trainers take, with `--set`. Click would suggest `--help`."""
    settable = error.ctx and any("--set" in each.opts for each in error.ctx.command.params)
    if settable and error.option_name.startswith("--") and set(error.possibilities or ()) <= {"--help"}:
        key = error.option_name.removeprefix("--").replace("-", "_")
        raise click.UsageError(f"{error.message} Did you mean --set {key}=VALUE?", error.ctx)


@click.group("engine", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hookloop", message="hookloop %(version)s")
def main() -> None:
    """Train PyTorch models. A recipe says what to train, and plugins say how."""
