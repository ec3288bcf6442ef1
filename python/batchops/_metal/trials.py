"""For each op, small CPU arguments that between them reach every kernel it can launch."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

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


TRIALS: dict[str, Callable[[], Iterator[Arguments]]] = {
    "randperm_batched": _randperm_batched,
    "randperm_batched_": _randperm_batched_,
    "shuffle": _shuffle,
    "shuffle_": _shuffle_,
    "shuffle_weights_": _shuffle_weights_,
    "apply_permutation": _apply_permutation,
    "permute_copy_": _permute_copy_,
    "mask_tokens": _mask_tokens,
}
