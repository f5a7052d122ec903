"""The command: `python -m benchmarks [NAME]... [--device D] [--rounds N]`."""

import importlib
import platform
import subprocess
import sys
import time
from pathlib import Path

import click
import torch

from ._compare import Different
from ._contenders import missing_peers

NAMES = (
    "tiny",
    "transformer",
    "cmudict",
    "gan",
    "paragraphs",
    "precision",
    "scaling",
    "checkpoint",
    "sharding",
    "compiled",
    "bf16_update",
    "planning",
    "remaining",
)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--device", default="cpu", show_default=True, help="Where to train.")
@click.option(
    "--rounds", type=click.IntRange(min=1), help="Rounds of each comparison, in place of its own number."
)
def main(names: tuple[str, ...], device: str, rounds: int | None) -> None:
    """Time hookloop against a hand-written loop and other trainers. Without a name, run every benchmark."""
    try:
        where = torch.empty(1, device=device).device
    except Exception as error:  # each backend fails in its own way
        raise click.BadParameter(str(error).partition("\n")[0], param_hint="--device") from None
    if len(names) == 1:
        _run(names[0], where, rounds)
        return
    # A process for each: one benchmark's imports, caches and freed memory would be felt by the next.
    flags = ["--device", device, *(["--rounds", str(rounds)] if rounds else [])]
    failed = [
        name for name in names or NAMES if subprocess.call([sys.executable, "-m", __package__, name, *flags])
    ]
    if failed:
        raise click.ClickException(f"failed: {', '.join(failed)}")


def _run(name: str, device: torch.device, rounds: int | None) -> None:
    torch.set_num_threads(1)
    click.echo(f"\n## {name}\n\n{hardware(device)}, one thread, torch {torch.__version__}")
    if name in NAMES[:4] and (missing := missing_peers()):
        click.echo(f'Not installed, so left out: {", ".join(missing)}. Install with: pip install ".[bench]"')
    start = time.monotonic()
    try:
        importlib.import_module(f"{__package__}.{name}").main(device, **{"rounds": rounds} if rounds else {})
    except Different as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"\n{name} took {time.monotonic() - start:.0f} s")


def hardware(device: torch.device) -> str:
    if name_of := getattr(torch.get_device_module(device), "get_device_name", None):
        return str(name_of(device))
    facts = Path("/proc/cpuinfo")
    lines = facts.read_text().splitlines() if facts.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{device.type} on {names[0] if names else platform.processor() or platform.machine()}"


if __name__ == "__main__":
    main()
