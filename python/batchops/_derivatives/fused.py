"""Runs a layer program's derivatives through the fused ops."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from batchops._derivatives import ops as eager
from batchops._derivatives.encoding import encode
from batchops._derivatives.program import Program, Request
from batchops._native import ops

_is_compiling = torch.compiler.is_compiling


class Prepared:
    """One request on one program, ready to be called many times."""

    def __init__(self, program: Program, request: Request) -> None:
        self.text = encode(program, request)

    def __call__(self, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """One result for each name in the request's `want`."""
        if _is_compiling():
            results: list[Tensor] = ops.derivatives(self.text, list(inputs), list(parameters))
            return results
        return eager.derivatives(self.text, inputs, parameters)

    def parameter_jacobian(
        self, inputs: Sequence[Tensor], parameters: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """Each sample's Jacobian in each needed parameter, [*batch, out, *parameter.shape]."""
        chosen = [index for index, need in enumerate(needed) if need]
        jacobians = iter(self.chosen_jacobians(inputs, parameters, chosen))
        return [next(jacobians) if need else None for need in needed]

    def chosen_jacobians(
        self, inputs: Sequence[Tensor], parameters: Sequence[Tensor], chosen: list[int]
    ) -> Sequence[Tensor]:
        compute = ops.parameter_jacobian if _is_compiling() else eager.parameter_jacobian
        return compute(self.text, list(inputs), list(parameters), chosen)


@functools.lru_cache(maxsize=256)
def prepare(program: Program, request: Request) -> Prepared:
    return Prepared(program, request)
