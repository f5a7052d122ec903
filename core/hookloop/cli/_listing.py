"""`engine plugins`."""

from __future__ import annotations

import inspect
import json

import click

from ._console import BadSetting, secrets
from ._core import registry, suggest
from ._options import REQUIRED, accepted_values, options_of, plain


@click.command()
@click.argument("name", required=False)
def plugins(name: str | None) -> None:
    """List the installed plugins, or one plugin's options."""
    origins = {
        plugin: " and ".join(f"{p.value} from {p.dist.name} {p.dist.version}" for p in points if p.dist)
        + (" (a conflict: uninstall one)" if points[1:] else "")
        for plugin, points in registry.installed().items()
    }
    if name is None:
        width = max(map(len, origins), default=0)
        click.echo("\n".join(f"{n:{width}}  {origins[n]}" for n in origins) or "No plugins are installed.")
        return
    if name not in origins:
        raise BadSetting(f"unknown plugin {name!r}{suggest(name, origins)}")
    kind = registry.load(name)
    page = click.HelpFormatter()
    page.write(f"{name}: {origins[name]}\n\n")
    page.write_text(inspect.getdoc(kind) or "")
    rows = []
    for key, option in options_of(kind).items():
        default = secrets.value(plain(option.default), key)
        default = default if isinstance(default, str) else json.dumps(default)
        takes = accepted_values(option.kind)
        takes = f"[{takes}]" if takes else "[only from Python]"
        rows.append(
            (
                f"{key} (required)" if option.default is REQUIRED else f"{key} = {default}",
                f"{option.help} {takes}".strip(),
            )
        )
    if rows:
        with page.section(f"Options, as in --set {name}.KEY=VALUE"):
            page.write_dl(rows)
    click.echo(page.getvalue().rstrip())
