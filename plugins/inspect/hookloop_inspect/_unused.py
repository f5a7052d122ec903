"""Parameters that a trial run did not train."""

from ._finding import Finding, Verdict, listing
from ._record import Record


def check(record: Record) -> Finding:
    windows = [window for window in record.windows if not window.skipped and "gradient" in window.parts]
    turns = [turn for turn in record.turns() if not turn.skipped and "gradient" in turn.parts]
    applied = [each.parts["gradient"] for each in windows] + [each.parts["gradient"] for each in turns]
    reason = next((window.skipped for window in reversed(record.windows) if window.skipped), None)
    if not applied:
        why = f"each was skipped ({reason})" if reason else "the step function gave None or a count of 0"
        return Finding(Verdict.FAULT, f"No update was made in {len(record.windows)} tries: {why}.")
    if never := record.never_applied():
        return Finding(Verdict.FAULT, f"The turn {never[0]!r} was skipped each time ({reason}).")
    updates = f"{len(applied)} {'turns' if turns else 'updates'}"
    reached = {name for gradients in applied for name in gradients}
    moved = {name for gradients in applied for name, mark in gradients.items() if not mark.zero}
    # A turn that has come and reached nothing is a fault. One that has not come may begin later.
    idle = [names for names in record.by_optimizer if turns and all(applied) and reached.isdisjoint(names)]
    waiting = [name for name in record.trained if any(name in names for names in idle)]
    missing = [name for name in record.trained if name not in reached and name not in waiting]
    zero = [name for name in record.trained if name in reached - moved]
    faults: list[str] = []
    notes: list[str] = []
    if missing:
        faults += [
            f"No gradient in {updates}: {listing(missing)}.",
            "Likely cause: the module is never called, or detach() or no_grad() cuts it off. If that is "
            "meant, freeze it with requires_grad_(False); if only some batches use it, raise --updates.",
        ]
    if record.unowned:
        faults += [
            f"In no optimizer: {listing(record.unowned)}.",
            "Give them to one, or freeze them with requires_grad_(False), which also spares their backward.",
        ]
    if record.strays:
        faults += [
            f"Used by the loss, but neither trained nor saved: {listing(record.strays, 4)}.",
            "Likely cause: modules in a plain list or dict, or made in forward. Use nn.ModuleList or "
            "nn.ModuleDict; freeze a second model, such as a teacher, with requires_grad_(False).",
        ]
    if zero:
        (notes if moved else faults).append(
            f"A gradient of exactly zero: {listing(zero)}. Look for dead units, a mask or a factor of zero."
        )
    last = next(window.parts["weights"] for window in reversed(record.windows) if "weights" in window.parts)
    changes = [last[name].distance(record.start[name]) for name in moved & last.keys() & record.start.keys()]
    if changes and not any(changes):
        faults.append(f"No weight has changed in {updates}. Is the learning rate zero?")
    if record.frozen:
        notes.append(f"Frozen: {listing(record.frozen)}.")
    if waiting:
        late = f"No turn came for the optimizer of {listing(waiting)}. If it begins later, raise --updates."
        return Finding(Verdict.FAULT if faults else Verdict.UNCHECKED, *faults, late, *notes)
    if faults or notes:
        return Finding(Verdict.FAULT if faults else Verdict.EXPECTED, *faults, *notes)
    return Finding(Verdict.OK, f"Yes: {len(record.trained)} of {len(record.trained)}.")
