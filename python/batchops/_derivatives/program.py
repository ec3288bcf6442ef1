"""The layer program: what a model does to one sample, as a short list of steps.

Each step makes one vector of `width` features. Steps name earlier steps by position, and tensors
by position in a list of parameters that travels beside the program. The last step is the output.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

MAX_STEPS = 4096  # as in csrc/plan/derivatives/program.cpp

# Each quantity's dims are the first so many of [out, in, in].
RANKS = {
    "value": 1,
    "jacobian": 2,
    "divergence": 0,
    "laplacian": 1,
    "hessian_diagonal": 2,
    "hessian": 3,
}


class Function(enum.IntEnum):
    """An elementwise function of x, with the meaning of its constants `a` and `b`."""

    TANH = 0
    SIGMOID = 1
    SIN = 2  # sin(a * x)
    COS = 3  # cos(a * x)
    SOFTPLUS = 4  # a: beta, b: threshold
    SILU = 5
    GELU = 6
    GELU_TANH = 7
    RELU = 8
    LEAKY_RELU = 9  # a: negative slope
    ELU = 10  # b * (x if x > 0 else a * expm1(x)), which covers SELU
    EXP = 11
    AFFINE = 12  # a * x + b
    RSQRT = 13  # if a is 1, it is kept finite and counts as a constant


@dataclass(frozen=True)
class Input:
    """The model's input number `index`."""

    width: int
    index: int


@dataclass(frozen=True)
class Parameter:
    """A parameter of shape [width], the same for every sample."""

    width: int
    index: int


@dataclass(frozen=True)
class Linear:
    """weight @ source + bias, for parameters of shape [width, source's width] and [width]."""

    width: int
    source: int
    weight: int
    bias: int | None = None


@dataclass(frozen=True)
class Activation:
    width: int
    source: int
    function: Function
    a: float = 0.0
    b: float = 0.0


@dataclass(frozen=True)
class Add:
    """left + right, both of this width."""

    width: int
    left: int
    right: int


@dataclass(frozen=True)
class Multiply:
    """left * right, both of this width."""

    width: int
    left: int
    right: int


@dataclass(frozen=True)
class Columns:
    """Feature i is `picks[i]`, a (step, feature) pair: concatenation, slicing or broadcasting."""

    width: int
    picks: tuple[tuple[int, int], ...]


Step = Input | Parameter | Linear | Activation | Add | Multiply | Columns
Program = tuple[Step, ...]


@dataclass(frozen=True)
class Request:
    """What to compute: quantities by public name, for these input and output columns."""

    want: tuple[str, ...]
    wrt: tuple[int, ...]
    outputs: tuple[int, ...]

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Of one sample's result."""
        return (len(self.outputs), len(self.wrt), len(self.wrt))[: RANKS[name]]


def runs_of(picks: Sequence[tuple[int, int]]) -> list[list[int]]:
    """Picks as runs of neighbouring features, each [step, first feature, length]."""
    runs: list[list[int]] = []
    for step, feature in picks:
        if runs and runs[-1][0] == step and runs[-1][1] + runs[-1][2] == feature:
            runs[-1][2] += 1
        else:
            runs.append([step, feature, 1])
    return runs
