"""The peak memory that `--dry-run` predicts is that of the real run, under gradient accumulation."""

import re
import sys
import tempfile

from .checks import SKIPPED
from .recipe import engine_run

LOWEST, HIGHEST = 0.98, 1.1


def main(device: str, run_dir: str) -> None:
    # Gradients and activations of about one size, so that leaving either out would show.
    size = [] if device == "cpu" else ["--set=width=4096", "--set=length=400"]
    flags = [*size, "--set=accumulate=4", "--set=epochs=1"]
    predicted = re.search(r"peak memory ([\d,]+) MB", engine_run(device, *flags, "--dry-run"))
    real = re.search(r"really used (\d+) MB", engine_run(device, *flags, "--run-dir", run_dir))
    if real is None:
        print(f"Both runs worked, but torch does not count the memory of {device}.")
        sys.exit(SKIPPED)
    if predicted is None:
        sys.exit("--dry-run gave no peak memory")
    share = int(predicted[1].replace(",", "")) / int(real[1])
    print(f"Predicted {predicted[1]} MB, which is {share:.1%} of the real {real[1]} MB.")
    sys.exit(not LOWEST <= share <= HIGHEST)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], temporary)
