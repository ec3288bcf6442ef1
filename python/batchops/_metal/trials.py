"""For each op, small CPU arguments that between them reach every kernel it can launch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from batchops._derivatives.encoding import encode
from batchops._derivatives.program import (
    Activation,
    Columns,
    Function,
    Input,
    Linear,
    Request,
    Step,
)

Arguments = tuple[Any, ...]

# Traced swaps, swaps made one by one, and a bijection too long to permute in place unstaged.
_LENGTHS = (9, 100, 2051)


def _key() -> Tensor:
    return torch.tensor(-(3**39), device="cpu")


def _counting(*shape: int) -> Tensor:
    return torch.arange(torch.Size(shape).numel(), device="cpu").view(shape)


def _data() -> Iterator[tuple[Tensor, bool]]:
    """[2, n, bytes] for each size of unit, and whether to invert."""
    for case, (n, size) in enumerate(itertools.product(_LENGTHS, (1, 2, 4, 8, 16))):
        yield (_counting(2, n, size) % 251).to(torch.uint8), case % 2 == 1


def _perm(x: Tensor) -> Tensor:
    n = x.shape[1]
    return (_counting(2, n) * 13 + _counting(2, 1)) % n


def _randperm_batched() -> Iterator[Arguments]:
    for n, dtype in zip(_LENGTHS, (torch.uint8, torch.int16, torch.int32), strict=True):
        yield _key(), [3], n, None, dtype, None, 2**40, False, True
        yield _key(), [3], n, 8, None, _counting(3) * (n // 2), 0, True
        yield _key(), [3], n


def _randperm_batched_() -> Iterator[Arguments]:
    for n in _LENGTHS:
        yield _counting(3, n), _key(), n


def _shuffle() -> Iterator[Arguments]:
    for x, inverse in _data():
        yield x, _key(), [1], [0], None, inverse


def _shuffle_() -> Iterator[Arguments]:
    for x, inverse in _data():
        yield x, _key(), [1], [0], inverse


def _shuffle_weights_() -> Iterator[Arguments]:
    for x, inverse in _data():
        yield [x], _key(), ["weight"], "columns", "columns", inverse


def _apply_permutation() -> Iterator[Arguments]:
    for x, inverse in _data():
        yield x, _perm(x), [1], [0], inverse


def _permute_copy_() -> Iterator[Arguments]:
    for x, inverse in _data():
        yield [x], [x], _perm(x).int(), [1], [0], [], inverse


def _mask_tokens() -> Iterator[Arguments]:
    ids = _counting(3, 401) % 97
    yield ids, _key(), 103, 2**32 - 5, 0.9
    yield ids.int(), _key() + _counting(3), 103, 30522, 0.5, ids % 5 == 0, _counting(9)


def _wave(*shape: int, dtype: torch.dtype) -> Tensor:
    return (_counting(*shape).float() * 2.4).sin().div(shape[-1] ** 0.5).to(dtype)


def _net(widths: Sequence[int], function: Function, dtype: torch.dtype) -> Arguments:
    """The values and Jacobians of a net that swaps its two inputs, for five samples."""
    steps: list[Step] = [Input(2, 0), Columns(2, ((0, 1), (0, 0)))]
    parameters: list[Tensor] = []
    for width in widths:
        parameters += [_wave(width, steps[-1].width, dtype=dtype), _wave(width, dtype=dtype)]
        steps.append(Linear(width, len(steps) - 1, len(parameters) - 2, len(parameters) - 1))
        if function == Function.RSQRT:  # which needs a positive argument
            steps.append(Activation(width, len(steps) - 1, Function.EXP))
        steps.append(Activation(width, len(steps) - 1, function, 0.9, 1.1))
    program = encode(tuple(steps), Request(("value", "jacobian"), (0, 1), (0, 1)))
    return program, [_wave(5, 2, dtype=dtype)], parameters


def _derivatives() -> Iterator[Arguments]:
    for function in Function:
        yield _net([5, 2], function, torch.float32)
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        yield _net([70, 40, 2], Function.TANH, dtype)
    # Too many commands for one launch and tensors for its buffers, and then too wide to fuse.
    yield _net([2] * 30, Function.SIN, torch.float32)
    yield _net([130, 130, 2], Function.TANH, torch.float32)


def _derivatives_backward() -> Iterator[Arguments]:
    for program, inputs, parameters in _derivatives():
        gradients = [_wave(5, *shape, dtype=inputs[0].dtype) for shape in ([2], [2, 2])]
        yield program, inputs, parameters, gradients, list(range(1 + len(parameters)))


def _parameter_jacobian() -> Iterator[Arguments]:
    for program, inputs, parameters in _derivatives():
        yield program, inputs, parameters, list(range(len(parameters)))


TRIALS: dict[str, Callable[[], Iterator[Arguments]]] = {
    "randperm_batched": _randperm_batched,
    "randperm_batched_": _randperm_batched_,
    "shuffle": _shuffle,
    "shuffle_": _shuffle_,
    "shuffle_weights_": _shuffle_weights_,
    "apply_permutation": _apply_permutation,
    "permute_copy_": _permute_copy_,
    "mask_tokens": _mask_tokens,
    "derivatives": _derivatives,
    "derivatives_backward": _derivatives_backward,
    "parameter_jacobian": _parameter_jacobian,
}
