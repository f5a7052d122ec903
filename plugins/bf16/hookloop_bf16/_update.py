"""The compensated update: lift weights and residuals to float32, run the stock optimizer, round back.

The optimizer works on stand-ins. Giving a real parameter another dtype, even for a moment, would
replace the gradient accumulator on which DistributedDataParallel has its hook.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._joined import Joined, can_join, is_small
from ._optimizers import Reach, bare_step, is_per_element, parameters, reach
from ._residuals import Residuals
from ._rounding import NARROW, Dither, Scratch, Shapes, Span, allocate, join, split
from ._segments import Segment, as_sparse, segments_of

# Elements in a bucket. A CPU wants it in its cache; other devices want few launches.
_LEAST, _MOST_ON_CPU, _MOST = 1 << 14, 1 << 18, 1 << 23


def compensated_step(optimizer: Optimizer, residuals: Residuals, generator: torch.Generator) -> None:
    if reach(optimizer) is Reach.EVERYTHING:
        _step_at_once(optimizer, residuals, Dither(generator))
        return
    narrow = _trained(parameters([optimizer]))
    gradients = [each.grad for each in narrow]

    def step_narrow() -> None:
        with torch.no_grad():
            _Buckets(optimizer, residuals, generator, sum(map(Tensor.numel, narrow))).step()
        for parameter in narrow:
            parameter.grad = None

    # One real call, which the optimizer's hooks and a scheduler see. It runs its closure first,
    # and then updates what still has a gradient: the parameters that are not narrow.
    try:
        optimizer.step(step_narrow)  # type: ignore[arg-type]
    finally:
        for parameter, gradient in zip(narrow, gradients, strict=True):
            parameter.grad = gradient


def _trained(parameters: list[Tensor]) -> list[Any]:
    return [each for each in parameters if each.dtype in NARROW and each.grad is not None]


class _Buckets:
    """One update with one of torch's optimizers, a few segments at a time."""

    def __init__(
        self, optimizer: Optimizer, residuals: Residuals, generator: torch.Generator, total: int
    ) -> None:
        self._optimizer, self._residuals = optimizer, residuals
        self._dither = Dither(generator)
        self._device = generator.device
        self._limit = max(_LEAST, min(total // 8, _MOST_ON_CPU if self._device.type == "cpu" else _MOST))
        self._room = self._limit
        """The elements that the bucket being filled can still take."""
        self._cuts = reach(optimizer) is Reach.ELEMENT
        self._scratch = Scratch(self._limit, self._device)
        self._step = bare_step(type(optimizer))
        self._twin = object.__new__(type(optimizer))
        vars(self._twin).update(vars(optimizer))

    def step(self) -> None:
        for group in self._optimizer.param_groups:
            bucket: list[Segment] = []
            self._room = self._limit
            for segment in self._segments(group):
                fits = self._cuts and segment.gradient.numel() <= self._room
                if bucket and not (fits and _alike(segment, bucket[0])):
                    self._update(group, bucket)
                    bucket, self._room = [], self._limit
                bucket.append(segment)
                self._room -= segment.gradient.numel()
            if bucket:
                self._update(group, bucket)
        for parameter in [each for each, state in self._optimizer.state.items() if not state]:
            del self._optimizer.state[parameter]  # plain SGD has none

    def _segments(self, group: dict[str, Any]) -> Iterator[Segment]:
        # By size, so that the small ones share a bucket and equal ones follow each other.
        present = sorted(_trained(group["params"]), key=Tensor.numel)
        for size, equals in itertools.groupby(present, Tensor.numel):
            waiting = list(equals)
            if not (self._cuts and is_small(waiting[0])):
                yield from self._one_by_one(group, waiting)
                continue
            while waiting:
                count = self._room // size or self._limit // size  # to fill this bucket, or else the next
                some, waiting = waiting[:count], waiting[count:]
                gradients = [each.grad for each in some]
                states = [self._optimizer.state[each] for each in some]
                if can_join(some, gradients, states):
                    yield Joined(some, [self._residuals[each] for each in some], gradients, states)
                else:
                    yield from self._one_by_one(group, some)

    def _one_by_one(self, group: dict[str, Any], parameters: list[Any]) -> Iterator[Segment]:
        for parameter in parameters:
            gradient = parameter.grad
            if gradient.is_sparse and (group.get("momentum") or not self._cuts):
                gradient = gradient.to_dense()  # rows without a gradient move too
            state = self._optimizer.state[parameter]
            for key, value in state.items():  # somebody may have put it there since `setup`
                if is_per_element(key, value, parameter) and value.dtype is not torch.bfloat16:
                    state[key] = value.bfloat16()
            limit = self._limit if self._cuts else parameter.numel()
            yield from segments_of(parameter, self._residuals[parameter], state, gradient, limit)

    def _update(self, group: dict[str, Any], bucket: list[Segment]) -> None:
        shapes = tuple([segment.gradient.shape for segment in bucket])
        weights = [segment.of(segment.parameter) for segment in bucket]
        residuals = [segment.of(segment.residual) for segment in bucket]
        exact, gradients = self._scratch.span("(weight)", shapes), self._scratch.span("(gradient)", shapes)
        join(weights, residuals, exact, spare=gradients)
        torch._foreach_copy_(gradients.values, [segment.gradient for segment in bucket])
        for stand_in, gradient in zip(exact.values, gradients.values, strict=True):
            stand_in.grad = as_sparse(gradient) if bucket[0].gathered else gradient
        states, lifted = self._lift_state(bucket, shapes)

        self._twin.param_groups = [{**group, **self._fusing(group, bucket), "params": exact.values}]
        self._twin.state = defaultdict(dict, zip(exact.values, states, strict=True))
        self._step(self._twin)

        split(exact, gradients, weights, residuals, self._dither)
        self._store_state(bucket, shapes, states, lifted)
        for segment in bucket:
            segment.put_back()

    def _lift_state(
        self, bucket: list[Segment], shapes: Shapes
    ) -> tuple[list[dict[str, Any]], dict[str, list[Tensor]]]:
        """The stand-ins' state, and by key the narrow parts that it came from."""
        states: list[dict[str, Any]] = [{} for _ in bucket]
        lifted = {}
        for key, example in bucket[0].before.items():
            if is_per_element(key, example, bucket[0].parameter):
                lifted[key] = [segment.of(segment.before[key]) for segment in bucket]
                values = self._scratch.span(key, shapes).values
                torch._foreach_copy_(values, lifted[key])
            else:
                values = [segment.scalar(key) for segment in bucket]
            for state, value in zip(states, values, strict=True):
                state[key] = value
        return states, lifted

    def _store_state(
        self,
        bucket: list[Segment],
        shapes: Shapes,
        states: list[dict[str, Any]],
        lifted: dict[str, list[Tensor]],
    ) -> None:
        for key, example in states[0].items():
            if key not in lifted and not is_per_element(key, example, bucket[0].gradient):
                for segment, state in zip(bucket, states, strict=True):
                    segment.state[key] = state[key]
                continue
            span = self._scratch.span(key, shapes)
            if example is not span.values[0]:  # the optimizer has just made it
                torch._foreach_copy_(span.values, [state[key] for state in states])
            parts = lifted.get(key) or [segment.of(_new_state(segment, key)) for segment in bucket]
            self._dither.round(span, parts)

    def _fusing(self, group: dict[str, Any], bucket: list[Segment]) -> dict[str, bool]:
        """Use the CPU's fused Adam unless the user has chosen. It is faster, and has the same state."""
        unchosen = group.get("fused", False) is None and group.get("foreach") is None
        plain = self._device.type == "cpu" and not (bucket[0].gathered or group.get("differentiable"))
        return {"fused": True} if unchosen and plain and "amsgrad" in group else {}


def _new_state(segment: Segment, key: str) -> Tensor:
    """Allocate state in bfloat16, also for float16 weights, whose range is too small for a moment."""
    state: dict[str, Tensor] = segment.state
    if state.get(key) is None:
        state[key] = torch.zeros_like(segment.parameter, dtype=torch.bfloat16)
    return state[key]


def _alike(one: Segment, other: Segment) -> bool:
    """Segments of one bucket have the same dtype and the same kinds of state."""
    same_form = one.parameter.dtype == other.parameter.dtype and one.gathered == other.gathered
    return same_form and one.before.keys() == other.before.keys()


def _step_at_once(optimizer: Optimizer, residuals: Residuals, dither: Dither) -> None:
    """One call, with a stand-in for every narrow parameter. The optimizer's state stays float32."""

    def span(parameter: Tensor) -> Span:
        return Span(allocate(parameter.numel(), parameter.device), [parameter.shape])

    def swap(replacements: dict[Tensor, Tensor]) -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [replacements.get(each, each) for each in group["params"]]
        for old, new in replacements.items():
            if old in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(old)

    stand_ins: dict[Tensor, Tensor] = {}
    for parameter in parameters([optimizer]):
        if parameter.dtype in NARROW and parameter.requires_grad:
            exact = span(parameter)
            join([parameter.detach()], [residuals[parameter]], exact, spare=span(parameter))
            stand_ins[parameter] = torch.nn.Parameter(exact.values[0])
            stand_ins[parameter].grad = None if parameter.grad is None else parameter.grad.float()
    swap(stand_ins)
    try:
        optimizer.step()
    finally:
        swap({stand_in: parameter for parameter, stand_in in stand_ins.items()})
    with torch.no_grad():
        for parameter, stand_in in stand_ins.items():
            exact = span(parameter)  # a copy, since the optimizer may have kept a view of the stand-in
            exact.values[0].copy_(stand_in)
            split(exact, span(parameter), [parameter], [residuals[parameter]], dither)
