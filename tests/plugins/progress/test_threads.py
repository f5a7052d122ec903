"""Predicting the time remaining leaves the other cores to the training."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import os, time
from pathlib import Path
import numpy as np

pool = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]

from hookloop_progress._cost import Cost, work_before

def naps():
    '''How often numpy's threads have gone to sleep, once they all are.'''
    while not all("(sleeping)" in (task / "status").read_text() for task in pool):
        time.sleep(0.01)
    lines = [line for task in pool for line in (task / "status").read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt_switches"))

class Data:
    def shapes(self):
        return np.column_stack([np.full(300_000, 8), np.linspace(20, 400, 300_000)])

before, cost = naps(), Cost()
cost.begin(work_before(Data()))
for step in range(200):
    cost.observe(step, step + 1, 1 + step % 3 / 10)
assert cost.between(200, 300_000) > 0
fitted = naps()
np.ones((500, 500)) @ np.ones((500, 500))
print(fitted - before, naps() - fitted)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_fits_do_not_wake_the_threads_of_numpy():
    env = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    by_fits, by_a_product = map(int, done.stdout.split())
    if not by_a_product:
        pytest.skip("numpy has no threads to wake here")
    assert by_fits == 0
