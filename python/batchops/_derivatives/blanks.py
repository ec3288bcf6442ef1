"""Tensors such as `torch.zeros(len(x), 3)`, which turn into symbols when the model fills them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchops._derivatives.nested import substitute
from batchops._derivatives.symbols import Symbol, Trace

_FILLS: dict[object, float] = {
    **dict.fromkeys((torch.zeros, torch.empty, Tensor.new_zeros, Tensor.new_empty), 0),
    **dict.fromkeys((torch.ones, Tensor.new_ones), 1),
}


class Blanks:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        # Both are by id, and the tape keeps the tensors alive.
        self._fills: dict[int, float] = {}  # of those that nothing can share memory with
        self._symbols: dict[int, Symbol] = {}

    def note(self, func: Any, tensors: list[Tensor], result: Any) -> None:
        """Follows a call that took these tensors."""
        fill = _FILLS.get(func)
        for tensor in tensors:
            if tensor is not result:
                self._fills.pop(id(tensor), None)
        if fill is not None:
            self._fills[id(result)] = fill

    def promote(self, tensor: Any) -> None:
        """Makes a symbol stand for `tensor` from now on, if it is a blank of the batch's shape."""
        trace, rank = self._trace, len(self._trace.batch)
        fill = self._fills.get(id(tensor))
        if fill is not None and (tensor.shape[:rank], tensor.dtype) == (trace.batch, trace.dtype):
            trace.depends_on_batch = True
            trace.described.append(tensor)
            shaped = Symbol(trace, trace.batch, np.empty(tensor.shape[rank:], np.int64))
            self._symbols.setdefault(id(tensor), trace.filled(shaped, fill))

    def replace(self, value: Any) -> Any:
        if not self._symbols:
            return value
        return substitute(value, Tensor, lambda tensor: self._symbols.get(id(tensor), tensor))
