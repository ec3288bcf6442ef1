"""Collects the steps of a layer program while a model is traced, and describes the result."""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from batchops._derivatives.program import (
    Activation,
    Add,
    Columns,
    Function,
    Input,
    Linear,
    Multiply,
    Parameter,
    Program,
    Step,
)

# One sample's part of a tensor. Each entry names a feature of a step, so that indexing, joining
# and broadcasting are done by NumPy and cost the program nothing until something is computed.
Cells = NDArray[np.int64]
_STEP = 1 << 32


def _sources(step: Step) -> set[int]:
    if isinstance(step, (Linear, Activation)):
        return {step.source}
    if isinstance(step, (Add, Multiply)):
        return {step.left, step.right}
    return {source for source, _ in step.picks} if isinstance(step, Columns) else set()


def _renumber(step: Step, steps: dict[int, int], parameter: Callable[[int], int]) -> Step:
    if isinstance(step, Parameter):
        return Parameter(step.width, parameter(step.index))
    if isinstance(step, Linear):
        weight = parameter(step.weight)
        bias = None if step.bias is None else parameter(step.bias)
        return Linear(step.width, steps[step.source], weight, bias)
    if isinstance(step, Activation):
        return dataclasses.replace(step, source=steps[step.source])
    if isinstance(step, (Add, Multiply)):
        return type(step)(step.width, steps[step.left], steps[step.right])
    if isinstance(step, Columns):
        return Columns(step.width, tuple((steps[source], at) for source, at in step.picks))
    return step


class Builder:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._positions: dict[Step, int] = {}

    def add(self, step: Step) -> Cells:
        if step not in self._positions:
            self._positions[step] = len(self._steps)
            self._steps.append(step)
        return self._positions[step] * _STEP + np.arange(step.width, dtype=np.int64)

    def gather(self, cells: Cells) -> int:
        """The step that holds exactly these features."""
        sources, features = (part.tolist() for part in np.divmod(cells.ravel(), _STEP))
        first = sources[0]
        if set(sources) == {first} and features == list(range(self._steps[first].width)):
            return int(first)
        picks = tuple(zip(sources, features, strict=True))
        return int(self.add(Columns(len(picks), picks))[0] // _STEP)

    def reads_inputs(self, cells: Cells) -> bool:
        """Whether all of these are columns of the inputs, with nothing computed from them."""
        return all(isinstance(self._steps[at], Input) for at in (cells // _STEP).flat)

    def activate(self, cells: Cells, function: Function, a: float = 0.0, b: float = 0.0) -> Cells:
        if (function, a, b) == (Function.AFFINE, 1, 0):
            return cells.copy()
        source = self.gather(cells)
        inner = self._steps[source]
        # Only a plain scaling is merged: moving a shift past a scaling could cancel digits.
        if (
            function in (Function.SIN, Function.COS, Function.AFFINE)
            and isinstance(inner, Activation)
            and (inner.function, inner.b) == (Function.AFFINE, 0)
        ):
            source, a = inner.source, a * inner.a
        step = Activation(cells.size, source, function, float(a), float(b))
        return self.add(step).reshape(cells.shape)

    def combine(self, kind: type[Add | Multiply], left: Cells, right: Cells) -> Cells:
        left, right = np.broadcast_arrays(left, right)
        step: Step = kind(left.size, self.gather(left), self.gather(right))
        if isinstance(step, Add):
            product, shift = self._steps[step.left], self._steps[step.right]
            if isinstance(product, Linear) and product.bias is None and type(shift) is Parameter:
                step = dataclasses.replace(product, bias=shift.index)
        return self.add(step).reshape(left.shape)

    def finish(self, output: Cells) -> tuple[Program, list[int]]:
        """The inputs and the steps that `output` needs, and the old number of each parameter."""
        last = self.gather(output)
        if isinstance(self._steps[last], Input):
            picks = tuple((last, feature) for feature in range(output.size))
            last = int(self.add(Columns(output.size, picks))[0] // _STEP)
        inputs = [at for at, step in enumerate(self._steps) if isinstance(step, Input)]
        needed = {last}
        for at in range(last, -1, -1):
            if at in needed:
                needed |= _sources(self._steps[at])
        steps = {old: new for new, old in enumerate(inputs + sorted(needed.difference(inputs)))}
        parameters: dict[int, int] = {}
        program = tuple(
            _renumber(self._steps[at], steps, lambda i: parameters.setdefault(i, len(parameters)))
            for at in steps
        )
        return program, list(parameters)


def describe(step: Step) -> str:
    """What a step computes, with earlier steps written as %0, %1 and so on."""
    if isinstance(step, (Input, Parameter)):
        return f"{type(step).__name__.lower()} {step.index}"
    if isinstance(step, Linear):
        return f"linear(%{step.source}{', no bias' if step.bias is None else ''})"
    if isinstance(step, (Add, Multiply)):
        return f"%{step.left} {'+' if isinstance(step, Add) else '*'} %{step.right}"
    if isinstance(step, Columns):
        return f"columns({', '.join(f'%{source}' for source in sorted(_sources(step)))})"
    if step.function == Function.AFFINE:
        return f"{step.a:g} * %{step.source} + {step.b:g}"
    constants = "".join(f", {constant:g}" for constant in (step.a, step.b) if constant)
    return f"{step.function.name.lower()}(%{step.source}{constants})"
