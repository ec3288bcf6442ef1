"""Turns a reading into a plan for one request, and finds that plan again while its guards hold."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from batchops._C import GuardedCache
from batchops._derivatives.arguments import Selection, make_request
from batchops._derivatives.fused import prepare
from batchops._derivatives.general import Method, differentiate_model
from batchops._derivatives.program import Request
from batchops._derivatives.reading import Reading
from batchops._derivatives.trace import Traced

# Takes the inputs and the tensors that the guards fetched.
Fused = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
Operands = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[list[Tensor], list[Tensor]]]

CACHE = GuardedCache(128)
_find = CACHE.find
_prepare = functools.lru_cache(maxsize=128)(prepare)


def operands_of(traced: Traced) -> Operands:
    """A function from a call's inputs and the model's tensors to those of the program."""
    replay, contexts, dtype = traced.replay, len(traced.trace.contexts), traced.trace.dtype

    def operands(
        inputs: Sequence[Tensor], tensors: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        values = replay(tensors)
        converted = [x if x.dtype is dtype else x.to(dtype) for x in inputs]
        return converted + values[:contexts], values[contexts:]

    return operands


def fuse(reading: Reading, request: Request) -> tuple[Fused, list[Tensor]]:
    """The function that answers a request, and the tensors to give it now."""
    traced = reading.traced
    assert traced is not None
    prepared = _prepare(traced.program, request)
    if not (traced.replay.calls or traced.trace.contexts or reading.autocast):
        return prepared, traced.replay(reading.tensors)
    operands = operands_of(traced)
    return lambda inputs, tensors: prepared(*operands(inputs, tensors)), reading.tensors


def evaluate(
    model: Callable[..., Any],
    inputs: tuple[Tensor, ...],
    want: tuple[str, ...],
    wrt: Selection,
    outputs: Selection,
) -> Sequence[Tensor]:
    """One result for each name in `want`."""
    plan: Fused | tuple[Request, Method]
    found = _find(model, inputs, want, wrt, outputs)
    if found is not None:
        plan, tensors = found
        if isinstance(plan, tuple):
            return differentiate_model(model, inputs, *plan)
        try:
            return plan(inputs, tensors)
        except (RuntimeError, ValueError, TypeError):
            pass  # a parameter's dtype or device changed, which the op checks so the guards need not
    reading = Reading(model, inputs, want, wrt, outputs)
    request = make_request(want, wrt, outputs, inputs, reading.width)
    if reading.traced is None:
        reading.remember(CACHE, (request, reading.probed.method), [])
        return differentiate_model(model, inputs, request, reading.probed.method)
    plan, tensors = fuse(reading, request)
    reading.remember(CACHE, plan, tensors)
    return plan(inputs, tensors)
