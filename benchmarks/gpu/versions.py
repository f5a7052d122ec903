"""Prints the versions and the device's name for the report. It fails if the device is not there."""

import platform
import sys
from importlib import metadata

import torch

from ..__main__ import hardware


def main(name: str) -> None:
    print(
        f"hookloop {metadata.version('hookloop')}, Python {platform.python_version()}, {platform.platform()}"
    )
    cudnn = torch.backends.cudnn.version()
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, HIP {torch.version.hip}, cuDNN {cudnn}")
    device = torch.empty(1, device=name).device
    print(f"{torch.get_device_module(device).device_count()} x {hardware(device)}")
    if torch.distributed.is_available() and torch.distributed.is_nccl_available():
        print("NCCL", ".".join(map(str, torch.cuda.nccl.version())))


if __name__ == "__main__":
    main(sys.argv[1])
