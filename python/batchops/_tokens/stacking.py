"""Stacks the fields of a batch that are not padded, such as labels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchops._arguments import require_unmasked

Column = tuple[Any, ...]
_NUMPY = (np.ndarray, np.generic)
_UNREADABLE = (TypeError, ValueError, RuntimeError, OverflowError)


def stack(column: Column, field: str) -> Tensor:
    """The column as one tensor, in the dtype that a loss expects."""
    require_unmasked(column, field)
    try:
        stacked = _as_one_tensor(column)
    except _UNREADABLE as error:
        _require_alike(column, field)
        raise TypeError(f"the samples of {field} cannot be stacked: {error}") from None
    if stacked.dtype is torch.float64:
        return stacked.to(torch.get_default_dtype())
    is_integer = not (stacked.is_floating_point() or stacked.is_complex())
    return stacked.long() if is_integer and stacked.dtype is not torch.bool else stacked


def _as_one_tensor(column: Column) -> Tensor:
    if isinstance(column[0], Tensor):
        stacked = torch.stack([torch.as_tensor(value, device="cpu") for value in column])
    elif _are_numpy_of_one_dtype(column):
        stacked = torch.from_numpy(np.array(column))
    else:
        values = [value.tolist() if isinstance(value, _NUMPY) else value for value in column]
        stacked = torch.tensor(values, device="cpu")
    if stacked.dtype is torch.uint64 and (stacked.long() < 0).any():
        raise OverflowError("an integer does not fit in int64")
    return stacked


def _are_numpy_of_one_dtype(column: Column) -> bool:
    """NumPy would stack signed and unsigned integers as floats, and objects as objects."""
    first = column[0]
    if not isinstance(first, _NUMPY) or first.dtype.hasobject:
        return False
    return all(isinstance(value, _NUMPY) and value.dtype == first.dtype for value in column)


def _require_alike(column: Column, field: str) -> None:
    shapes = []
    for number, value in enumerate(column):
        try:
            shapes.append(list(_as_one_tensor((value,)).shape[1:]))
        except _UNREADABLE:
            raise TypeError(
                f"sample {number} of {field} must hold floats, or integers that fit in int64, "
                f"but is {value!r:.60}"
            ) from None
        if shapes[number] != shapes[0]:
            raise ValueError(
                f"sample {number} of {field} has shape {shapes[number]}, but sample 0 has "
                f"{shapes[0]}; this field is not padded"
            ) from None
