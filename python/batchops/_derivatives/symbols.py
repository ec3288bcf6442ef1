"""Stand-ins for the tensors that depend on a model's inputs, and the trace they belong to."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchops._derivatives.builder import Builder, Cells
from batchops._derivatives.program import Input, Parameter
from batchops._derivatives.tape import Tape


class Unfusable(Exception):
    """The model does something that a layer program cannot express."""


class Symbol(Tensor):
    """A tensor of shape [*batch, *cells.shape] with no data, so that its size costs nothing."""

    origin: "Trace"
    batch: tuple[int, ...]
    cells: Cells
    detached = False

    def __new__(cls, trace: "Trace", batch: tuple[int, ...], cells: Cells) -> "Symbol":
        symbol: Symbol = cls.of_shape(trace, (*batch, *cells.shape))
        symbol.origin, symbol.batch, symbol.cells = trace, batch, cells
        return symbol

    @classmethod
    def of_shape(cls, trace: "Trace", shape: tuple[int, ...]) -> Any:
        return Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
            cls, shape, dtype=trace.dtype, device=trace.device, requires_grad=True
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unfusable("it is called from native code")

    def holding(self, cells: Any) -> "Symbol":
        return Symbol(self.origin, self.batch, np.asarray(cells))

    def axis(self, dim: int, added: int = 0) -> int:
        """The axis of `cells` that is `dim` of the whole tensor, once it has `added` more dims."""
        rank = len(self.batch) + self.cells.ndim + added
        if not -rank <= dim < rank or dim % rank < len(self.batch):
            raise Unfusable("it works along the batch")
        return dim % rank - len(self.batch)


def _memory(cells: Cells) -> Any:
    return cells if cells.base is None else cells.base


class Trace:
    """What is known of a model so far."""

    def __init__(self, inputs: tuple[Tensor, ...], dtype: torch.dtype, autocast: bool) -> None:
        self.builder = Builder()
        self.tape = Tape()
        self.dtype = dtype
        self.device = inputs[0].device
        self.autocast = autocast
        self.batch = tuple(inputs[0].shape[:-1])
        self.depends_on_batch = False  # whether another batch shape could give another program
        self.unguarded: str | None = None
        self.described: list[Tensor] = []  # whose shape, dtype or device mattered
        self.indices: list[Tensor] = []  # whose contents mattered
        self.contexts: list[int] = []  # tape numbers of per-sample tensors that the model holds
        self.rows: dict[int, Tensor] = {}  # by id, for constants whose rows are all the same
        self._maybe_shared: list[Cells] = []
        self.inputs = [
            Symbol(self, self.batch, self.builder.add(Input(x.shape[-1], index)))
            for index, x in enumerate(inputs)
        ]

    def maybe_view(self, x: Symbol, batch: tuple[int, ...], cells: Cells) -> Symbol:
        """A result that shares memory with `x` or not, depending on strides."""
        self._maybe_shared += [_memory(x.cells), _memory(cells)]
        return Symbol(self, batch, cells)

    def overwrite(self, x: Symbol, value: Symbol) -> None:
        if any(_memory(x.cells) is memory for memory in self._maybe_shared):
            raise Unfusable("it writes to a reshaped tensor")
        if value.batch != x.batch:
            raise Unfusable("it broadcasts across the batch")
        x.cells[...] = value.cells

    def convert(self, tensor: Tensor) -> Tensor:
        """`tensor` in the inputs' dtype and device, if an elementwise op would convert it too."""
        self.described.append(tensor)
        if tensor.device != self.device:
            if tensor.ndim:
                raise Unfusable(f"it mixes {tensor.device} with {self.device}")
            # Unlike a copy, adding a CPU scalar does not wait for the device.
            zero = self.tape.run(torch.zeros, (), dtype=self.dtype, device=self.device)
            tensor = self.tape.run(torch.add, zero, tensor)
        if tensor.dtype == self.dtype:
            return tensor
        promoted = torch.promote_types(tensor.dtype, self.dtype)
        if tensor.is_complex() or (tensor.ndim and promoted != self.dtype):
            raise Unfusable(f"it mixes {tensor.dtype} with {self.dtype}")
        converted: Tensor = self.tape.run(Tensor.to, tensor, self.dtype)
        return converted

    def weight(self, tensor: Tensor) -> int:
        """The tape number of a matrix product's operand, which torch would not convert."""
        if isinstance(tensor, Symbol):
            raise Unfusable("both of its operands depend on the inputs")
        if self.autocast:
            tensor = self.convert(tensor)
        if tensor.dtype != self.dtype:
            raise Unfusable(f"it mixes {tensor.dtype} with {self.dtype}")
        if tensor.device != self.device:
            raise Unfusable(f"it mixes {tensor.device} with {self.device}")
        return self.tape.number(tensor)

    def lift(self, value: Tensor, like: Symbol, broadcast: bool = True) -> Symbol:
        """Any tensor as a symbol whose batch lines up with that of `like`."""
        rank = len(like.batch)
        if isinstance(value, Symbol):
            if value.batch != like.batch or (rank and value.cells.ndim != like.cells.ndim):
                raise Unfusable("it broadcasts across the batch")
            return value
        if id(value) in self.rows and (value.ndim, like.batch) == (like.ndim, self.batch):
            self.described.append(value)
            self.depends_on_batch = broadcast = True
            value = self.rows[id(value)]
        value = self.convert(value)
        shape = (1,) * (rank + like.cells.ndim - value.ndim) + tuple(value.shape)
        if rank and len(shape) != rank + like.cells.ndim:
            raise Unfusable("it broadcasts across the batch")
        leading, features = shape[:rank], shape[rank:]
        width = math.prod(features)
        if not broadcast or math.prod(leading) != 1:
            self.depends_on_batch = True
            if not broadcast and leading != like.batch:
                raise Unfusable("its operands have different batch shapes")
        if math.prod(leading) == 1:
            flat = value if value.ndim == 1 else self.tape.run(Tensor.reshape, value, width)
            cells = self.builder.add(Parameter(width, self.tape.number(flat)))
        else:
            if value.shape != (*like.batch, *features):
                value = self.tape.run(Tensor.expand, value, (*like.batch, *features))
            if value.shape != (*self.batch, width):
                value = self.tape.run(Tensor.reshape, value, (*self.batch, width))
            cells = self.builder.add(Input(width, len(self.inputs) + len(self.contexts)))
            self.contexts.append(self.tape.number(value))
        return like.holding(cells.reshape(features))

    def filled(self, like: Symbol, value: float) -> Symbol:
        fill = self.tape.run(torch.full, (1,), value, dtype=self.dtype, device=self.device)
        cell = self.builder.add(Parameter(1, self.tape.number(fill)))[0]
        return like.holding(np.full(like.cells.shape, cell))
