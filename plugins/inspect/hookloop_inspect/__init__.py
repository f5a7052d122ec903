"""The commands `engine verify` and `engine plot`.

`engine --help` imports this package, so torch and matplotlib wait until a command runs.
"""

from ._commands import plot, verify

__all__ = ["plot", "verify"]
