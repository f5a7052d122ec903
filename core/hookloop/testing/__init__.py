"""The conformance kit, for a plugin's own tests. Importing it does not import torch."""

import logging
from collections.abc import Collection, Sequence

__all__ = ["check_plugin"]


def check_plugin(
    plugin: object,
    *,
    observer: bool = False,
    ranks: bool = False,
    beside: Sequence[object] = (),
    skip: Collection[str] = (),
) -> dict[str, str]:
    """Train a tiny CPU model with a plugin in many ways, and check that the engine's promises hold.

    Args:
        plugin: An entry-point name, a class, a function that makes the plugin, or an instance, which
            is copied for each run and never used itself.
        observer: Also check that the plugin changes no result.
        ranks: Also check, in two real processes, that two ranks stay equal, and that shards give what
            replicas do. The second only logs a warning, unless "shard" is in `beside`.
        beside: Other plugins to have in every run, given in the same ways.
        skip: Names of checks that the plugin fails on purpose.

    Returns:
        The checks that passed because the plugin refused them with an `EngineError`, each with its message.

    Raises:
        AssertionError: Lists each failure and what to change.
    """
    __tracebackhide__ = True
    from ._results import run_checks  # noqa: PLC0415 (`engine --help` imports this package)

    results = list(run_checks(plugin, observer=observer, ranks=ranks, beside=beside, skip=skip))
    for result in results:
        if result.status == "warning":
            logging.getLogger("hookloop").warning("%s", result)
    if failures := [str(result) for result in results if result.status == "FAILED"]:
        raise AssertionError("\n".join(["the plugin does not conform:", *failures]))
    return {result.name: result.details[0] for result in results if result.status == "ok" and result.details}
