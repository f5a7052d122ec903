"""What the command uses of the core's private modules before torch is imported.

Only this module and `_core_torch` import from those, so together they are the command's whole interface.
"""

from .._base.atomic import replacing, sync
from .._base.errors import EngineError, suggest
from .._base.jsonable import jsonable
from .._base.redaction import HIDDEN, Redactor
from .._base.spool import Spool
from .._persistence import run_files
from .._persistence.lock import is_locked
from .._plugins import registry

__all__ = [
    "HIDDEN",
    "EngineError",
    "Redactor",
    "Spool",
    "is_locked",
    "jsonable",
    "registry",
    "replacing",
    "run_files",
    "suggest",
    "sync",
]
