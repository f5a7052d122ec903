"""Each trial has a process of its own, as a real run has.

Within one process, a recipe's module-level state would leak from trial to trial: that fakes
differences between two runs, and hides those after a resume.
"""

import contextlib
import multiprocessing
import os
import pkgutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from hookloop import EngineError

from ._torch_private import IMPORTED_BY_OPTIMIZERS


def isolated(function: str, *args: Any, new_interpreter: bool = False) -> Any:
    """Call a `module:function` of this package. It goes by name so that this process needs no torch.

    Where it can, the process is forked from one that has imported torch, which saves seconds.
    A new interpreter also hashes strings differently.
    """
    context: Any = multiprocessing.get_context("spawn")
    if sys.platform == "linux" and not new_interpreter:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", IMPORTED_BY_OPTIMIZERS])
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(_call, function, *args).result()
        except BrokenProcessPool:
            raise EngineError(
                "a trial's process died without an error; it may have run out of memory"
            ) from None


def _call(function: str, *args: Any) -> Any:
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would in a real run
    sys.dont_write_bytecode = True  # beside the recipe
    target = pkgutil.resolve_name(f"{__package__}.{function}")
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        try:
            return target(*args)
        except EngineError:
            raise
        except (Exception, SystemExit) as error:
            raise EngineError(f"the recipe failed\n{_their_traceback(error)}") from None


def _their_traceback(error: BaseException) -> str:
    frames = error.__traceback__
    ours = ("hookloop", __package__, "pluggy", "importlib", "contextlib")
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in ours:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames or error.__traceback__)).rstrip()
