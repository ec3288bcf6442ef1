"""The `dim` and `per` arguments."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from batchops._arguments import as_ints


def read_dims(
    x: Tensor, dim: Any, per: Any, perm: Tensor | None = None
) -> tuple[list[int], list[int]]:
    """Both as lists of dims counted from 0. A `per` of None takes one dim for each of `perm`'s."""
    dims = _wrap(dim, x, "dim")
    if per is not None and not isinstance(per, str):
        return dims, _wrap(per, x, "per")
    if per is None and (perm is None or perm.ndim < 2):
        return dims, []
    others = [each for each in range(x.ndim) if each not in dims]
    if per is None:
        return dims, others[: perm.ndim - 1]  # type: ignore[union-attr]
    if per != "all":
        raise ValueError(f"per must be a dim, several dims or 'all', but is {per!r}")
    return dims, others


def _wrap(given: Any, x: Tensor, name: str) -> list[int]:
    rank, wrapped = x.ndim, []
    for dim in (given,) if type(given) is int else as_ints(given, name):
        if not -rank <= dim < rank:
            raise ValueError(f"{name} {dim} is out of range for a tensor of shape {list(x.shape)}")
        wrapped.append(dim % rank)
    return wrapped


def length_along(x: Tensor, dims: Sequence[int]) -> int:
    return math.prod([x.shape[dim] for dim in dims])


def after_merging(dims: list[int], others: Iterable[int]) -> list[int]:
    """Where `others` stand once `dims` have become one, where the first of them stood."""
    return [each - sum(min(dims) < dim < each for dim in dims) for each in others]
