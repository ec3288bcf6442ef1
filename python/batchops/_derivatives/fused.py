"""Runs a layer program's derivatives."""

from collections.abc import Sequence

from torch import Tensor

from batchops._derivatives.interpret import differentiate, differentiate_parameters
from batchops._derivatives.program import Program, Request


class Prepared:
    """One request on one program, ready to be called many times."""

    def __init__(self, program: Program, request: Request) -> None:
        self.program = program
        self.request = request

    def __call__(self, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """One result for each name in the request's `want`."""
        return differentiate(self.program, self.request, inputs, parameters)


def prepare(program: Program, request: Request) -> Prepared:
    return Prepared(program, request)


def parameter_jacobian(
    program: Program, inputs: Sequence[Tensor], parameters: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Each sample's Jacobian in each needed parameter, [*batch, out, *parameter.shape]."""
    chosen = [index for index, need in enumerate(needed) if need]
    jacobians = iter(differentiate_parameters(program, inputs, parameters, chosen))
    return [next(jacobians) if need else None for need in needed]
