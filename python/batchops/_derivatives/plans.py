"""Finds the plan for a call while its guards hold, and otherwise reads the model to make one."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from batchops._C import GuardedCache
from batchops._derivatives.arguments import Selection, make_request
from batchops._derivatives.general import differentiate_model
from batchops._derivatives.parameters import (
    find_parameters,
    fuse_parameters,
    general_parameter_jacobians,
)
from batchops._derivatives.reading import Reading
from batchops._derivatives.substitution import substitute_parameters

CACHE = GuardedCache(128)
_find = CACHE.find
# The ops check their parameters' dtype, device and shape, which saves the guards from doing so.
_REJECTED = (RuntimeError, ValueError, TypeError)


def evaluate(
    model: Callable[..., Any],
    inputs: tuple[Tensor, ...],
    want: tuple[str, ...],
    wrt: Selection,
    outputs: Selection,
) -> Sequence[Tensor]:
    """One result for each name in `want`."""
    if is_dynamo_compiling():
        from batchops._derivatives.compiled import capture  # it imports torch._dynamo

        return capture(evaluate, model, inputs, want, wrt, outputs)  # type: ignore[no-any-return]
    found = _find(model, inputs, want, wrt, outputs)
    if found is not None:
        plan, tensors = found
        if isinstance(plan, tuple):
            return differentiate_model(model, inputs, *plan)
        try:
            return plan(inputs, tensors)  # type: ignore[no-any-return]
        except _REJECTED:
            pass
    reading = Reading(model, inputs, want, wrt, outputs)
    request = make_request(want, wrt, outputs, inputs, reading.width)
    if reading.traced is None:
        reading.remember(CACHE, (request, reading.method), [])
        return differentiate_model(model, inputs, request, reading.method)
    plan, tensors = reading.fuse(request)
    reading.remember(CACHE, plan, tensors)
    return plan(inputs, tensors)


def evaluate_parameters(model: Callable[..., Any], inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
    if is_dynamo_compiling():
        from batchops._derivatives.compiled import capture

        return capture(evaluate_parameters, model, inputs)  # type: ignore[no-any-return]
    found = _find(model, inputs, "parameters")
    if found is not None:
        (names, plan), tensors = found
        try:
            return dict(zip(names, plan(inputs, tensors), strict=True))
        except _REJECTED:
            pass
    reading = Reading(model, inputs, "parameters")
    named = find_parameters(model, reading)
    chosen = list(named.values())
    plan = fuse_parameters(reading, chosen)
    results: Sequence[Tensor]
    if plan is None:
        call = substitute_parameters(model, reading.reach, chosen)
        results = general_parameter_jacobians(call, inputs, chosen, reading.method)
    else:
        reading.remember(CACHE, (list(named), plan), chosen + reading.tensors)
        results = plan(inputs, chosen + reading.tensors)
    return dict(zip(named, results, strict=True))
