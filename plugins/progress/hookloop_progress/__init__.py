"""How far a run has come, and how long it has to go."""

from ._plugin import Progress

__all__ = ["Progress"]
