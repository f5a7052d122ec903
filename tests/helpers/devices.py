"""Fixtures for tests on an accelerator.

    def test_on_the_simulator(sim): ...       # `device="sim"` exists; see simdevice.py for `sim.reads`
    def test_on_any(accelerator): ...         # once with "sim", and once with "cuda" where there is one

The simulator cannot be uninstalled, so pytest runs such a test again in a process of its own.
Every other fixture works there as usual.

PYTEST_DONT_REWRITE, since that process imports this module before pytest starts.
"""

import io
import multiprocessing
import os
from contextlib import redirect_stdout

import pytest
import torch

_is_child = False


@pytest.fixture
def sim():
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot simulate a device")
    if _is_child:
        import simdevice

        return simdevice.install()


@pytest.fixture(
    params=[pytest.param("sim", marks=pytest.mark.sim), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def accelerator(request):
    if request.param == "sim":
        request.getfixturevalue("sim")
    return request.param


def pytest_itemcollected(item):
    if "sim" in item.fixturenames:
        item.add_marker(pytest.mark.sim)
    if item.get_closest_marker("sim"):
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if _is_child or not pyfuncitem.get_closest_marker("sim"):
        return None
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch", "torch._dynamo"])
    answers, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run_alone, args=(pyfuncitem.config.rootpath, pyfuncitem.nodeid, sender))
    child.start()
    sender.close()
    try:
        status, output = answers.recv()
        child.join(10)
    except EOFError:
        child.join()
        status, output = 1, f"the test's process died with status {child.exitcode}"
    finally:
        child.kill()
    if status:
        pytest.fail(output, pytrace=False)
    return True


def _run_alone(root, test, sender):
    global _is_child
    _is_child = True
    os.chdir(root)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with redirect_stdout(io.StringIO()) as output:
        status = pytest.main([test, "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "pytest_timeout"])
    sender.send((int(status), output.getvalue()))
