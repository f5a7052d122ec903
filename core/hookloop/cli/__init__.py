"""The command `engine`, and what other packages need to add a subcommand.

Nothing in this package imports torch until a command needs it.
"""

from ._job import Job, job_options
from ._main import main

__all__ = ["Job", "job_options", "main"]
