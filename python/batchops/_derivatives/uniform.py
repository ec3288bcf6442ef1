"""Finds constants with the same row for every sample, such as `code.expand(len(x), -1)`.

The program takes that one row, so neither the constant nor its gradient grows with the batch.
"""

import math
from typing import Any

import torch
from torch import Tensor

from batchops._derivatives.nested import collect, substitute
from batchops._derivatives.rules import ELEMENTWISE, spellings
from batchops._derivatives.symbols import Symbol, Trace


def _all(*names: str) -> set[object]:
    return {function for name in names for function in spellings(name)}


_ZEROS, _ONES = _all("zeros", "new_zeros"), _all("ones", "new_ones")
_FULL = _all("full", "new_full")
_SPREADS = _all("expand", "broadcast_to", "repeat", "tile")
_CONVERTS = _all("to", "type_as", "float", "double")


def _row(trace: Trace, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> Any:
    rank, run = len(trace.batch), trace.tape.run
    shape = (1,) * rank + tuple(result.shape[rank:])

    def fits(tensor: Tensor) -> bool:
        return all(
            size in (1, full) for size, full in zip(tensor.shape[::-1], shape[::-1], strict=False)
        )

    if func in _ZEROS or func in _ONES or func in _FULL:
        fill = kwargs.get("fill_value", args[-1]) if func in _FULL else int(func in _ONES)
        if isinstance(fill, (int, float)):
            return run(torch.full, shape, fill, dtype=result.dtype, device="cpu")
    elif func in _SPREADS and fits(args[0]):
        return run(Tensor.expand, args[0], shape)
    elif func in _CONVERTS and id(args[0]) in trace.rows:
        return run(Tensor.to, trace.rows[id(args[0])], result.dtype)
    elif func in ELEMENTWISE:
        tensors = collect((args, kwargs))
        if all(x.ndim == result.ndim if id(x) in trace.rows else fits(x) for x in tensors):
            args, kwargs = substitute((args, kwargs), Tensor, lambda x: trace.rows.get(id(x), x))
            return run(func, *args, **kwargs)
    return None


def note_uniform(trace: Trace, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Records the one row of a call's result, if it has only one."""
    if not isinstance(result, Tensor) or isinstance(result, Symbol) or math.prod(trace.batch) < 2:
        return
    if result.shape[: len(trace.batch)] == trace.batch:
        row = _row(trace, func, args, kwargs, result)
        if row is not None:
            trace.rows[id(result)] = row
