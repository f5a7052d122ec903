"""As many ranks as there are devices train what one process does with gradient accumulation."""

import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from .checks import SKIPPED
from .recipe import engine_run, last_checkpoint

FLAGS = ("--set=dropout=0", "--plugin=gradclip")


def main(device: str, folder: Path) -> None:
    ranks = 2 if device == "cpu" else torch.get_device_module(device).device_count()
    if ranks == 1:
        print("NCCL needs a device for each rank, and there is one. See the check one-card.")
        sys.exit(SKIPPED)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    )
    engine_run(device, *FLAGS, "--run-dir", folder / "ranks", launcher=torchrun.split())
    sharded = "--plugin=shard", "--set=shard.blocks=Linear", "--run-dir", folder / "shards"
    engine_run(device, *FLAGS, *sharded, launcher=torchrun.split())
    engine_run(device, *FLAGS, "--run-dir", folder / "alone", f"--set=accumulate={ranks}")
    together, alone = last_checkpoint(folder / "ranks"), last_checkpoint(folder / "alone")
    if together["world_size"] != ranks:
        sys.exit(f"{together['world_size']} ranks took part, not {ranks}")
    torch.testing.assert_close(together["model"], alone["model"], rtol=1e-4, atol=1e-5)
    export = ["export", folder / "shards", "--out", folder / "shards.pt"]
    subprocess.run([sys.executable, "-m", "hookloop", *map(str, export)], check=True)
    torch.testing.assert_close(torch.load(folder / "shards.pt"), alone["model"], rtol=1e-4, atol=1e-5)
    print(f"{ranks} replicas and {ranks} shards end with the weights of one process with accumulate={ranks}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1].partition(":")[0], Path(temporary))
