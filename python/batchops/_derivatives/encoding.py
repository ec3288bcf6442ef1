"""A program and its request as one string, which is how the ops take them.

A string costs little to pass, and torch.compile and torch.export keep it as a constant. Clauses
are joined by ";": the format, want, wrt, outputs, then the steps. Lists of columns are written as
runs, and floats as the integers that share their bits. csrc/plan/derivatives/program.cpp reads it.

Exported programs store this text, so every later release must read each format that was released.
"""

import functools
import struct
from collections.abc import Sequence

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
    Request,
    Step,
    runs_of,
)

_FORMAT = "format 1"
_PLAIN_STEPS = {"input": Input, "parameter": Parameter, "add": Add, "multiply": Multiply}


def _clause(name: str, words: Sequence[object]) -> str:
    return " ".join(map(str, [name, *words]))


def _encode_step(step: Step) -> str:
    words: Sequence[int]
    if isinstance(step, (Input, Parameter)):
        words = [step.index]
    elif isinstance(step, Linear):
        words = [step.source, step.weight, -1 if step.bias is None else step.bias]
    elif isinstance(step, Activation):
        constants = struct.unpack("2q", struct.pack("2d", step.a, step.b))
        words = [step.source, int(step.function), *constants]
    elif isinstance(step, Columns):
        words = [number for run in runs_of(step.picks) for number in run]
    else:
        words = [step.left, step.right]
    return _clause(type(step).__name__.lower(), [step.width, *words])


def _encode_columns(name: str, columns: Sequence[int]) -> str:
    runs = runs_of([(0, column) for column in columns])
    return _clause(name, [number for run in runs for number in run[1:]])


def encode(program: Program, request: Request) -> str:
    return ";".join(
        [
            _FORMAT,
            _clause("want", request.want),
            _encode_columns("wrt", request.wrt),
            _encode_columns("outputs", request.outputs),
            *map(_encode_step, program),
        ]
    )


def _decode_step(clause: str) -> Step:
    name, *words = clause.split()
    width, *numbers = map(int, words)
    if name == "linear":
        source, weight, bias = numbers
        return Linear(width, source, weight, None if bias < 0 else bias)
    if name == "activation":
        a, b = struct.unpack("2d", struct.pack("2q", *numbers[2:]))
        return Activation(width, numbers[0], Function(numbers[1]), a, b)
    if name == "columns":
        runs = zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)
        return Columns(width, tuple((s, first + i) for s, first, n in runs for i in range(n)))
    step: Step = _PLAIN_STEPS[name](width, *numbers)
    return step


def _decode_columns(clause: str) -> tuple[int, ...]:
    numbers = [int(word) for word in clause.split()[1:]]
    runs = zip(numbers[::2], numbers[1::2], strict=True)
    return tuple(first + i for first, length in runs for i in range(length))


@functools.lru_cache(maxsize=256)
def decode(text: str) -> tuple[Program, Request]:
    header, *clauses = text.split(";")
    if header != _FORMAT:
        raise ValueError(
            f"program: expected {_FORMAT!r} in {header[:80]!r}; "
            "a later format needs a later batchops"
        )
    try:
        want, wrt, outputs, *steps = clauses
        request = Request(tuple(want.split()[1:]), _decode_columns(wrt), _decode_columns(outputs))
        return tuple(map(_decode_step, steps)), request
    except (ValueError, KeyError, TypeError, struct.error) as error:
        raise ValueError(f"program: cannot read {text[:80]!r}") from error


def keep_results(text: str, kept: Sequence[bool]) -> str:
    """The same program and request, wanting only the flagged results."""
    header, want, rest = text.split(";", 2)
    names = [name for name, keep in zip(want.split()[1:], kept, strict=True) if keep]
    return f"{header};{_clause('want', names)};{rest}"
