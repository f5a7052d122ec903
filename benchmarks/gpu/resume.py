"""A run that is killed and resumed ends as one that never was, and its checkpoint names no device."""

import signal
import sys
import tempfile
from pathlib import Path

import torch

from hookloop import map_tensors

from .recipe import engine_run, last_checkpoint

FLAGS = (
    *("--plugin=amp", "--set=amp.dtype=float16", "--set=amp.growth_interval=3", "--set=accumulate=2"),
    *(
        "--plugin=gradclip",
        "--set=gradclip.noise=0.001",
        "--set=gradclip.norm=1",
        "--set=checkpoints.every=3",
    ),
)


def main(device: str, folder: Path) -> None:
    engine_run(device, *FLAGS, "--run-dir", folder / "whole")
    engine_run(device, *FLAGS, "--run-dir", folder / "killed", status=-signal.SIGKILL, KILL_AT="34")
    output = engine_run(device, *FLAGS, "--run-dir", folder / "killed")
    if "began at batch 0\n" in output:
        sys.exit(f"{output}\nthe run started over")
    whole, resumed = last_checkpoint(folder / "whole"), last_checkpoint(folder / "killed")
    torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=0)
    devices: set[str] = set()
    map_tensors(lambda tensor: devices.add(tensor.device.type), resumed)
    if devices != {"cpu"}:
        sys.exit(f"the checkpoint has tensors on {sorted(devices)}")
    print("Killed and resumed with dropout, a loss scaler and gradient noise: the same weights, bit for bit.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
