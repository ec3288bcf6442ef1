"""Brings arguments from the forms that users have to the forms that the ops take."""

import operator
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.types import Device

Ints = int | Sequence[int]
TensorLike = Tensor | npt.ArrayLike

MASK_ADVICE = (
    "has masked entries, and a tensor cannot hold their mask; "
    "pass `.filled(value)`, or `.data` and `.mask` in turn"
)


def as_int(value: Any, name: str, limit: int = 2**63) -> int:
    """An integer from -2**63 up to, but not including, `limit`."""
    if type(value) is not int:
        if isinstance(value, torch.SymInt):
            return value  # type: ignore[return-value]
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
        require_unmasked(value, name)
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be one integer, but is {value!r}") from None
    # Comparing a traced size would add a guard on it.
    if not is_dynamo_compiling() and not -(2**63) <= value < limit:
        raise ValueError(f"{name} must fit in 64 bits, but is {value}")
    return value  # type: ignore[no-any-return]


def as_ints(values: Any, name: str) -> list[int]:
    """One integer or several, as a list."""
    if type(values) is not int and is_sequence(values):
        return [as_int(value, name) for value in values]
    return [as_int(values, name)]


def is_sequence(value: Any) -> bool:
    if isinstance(value, (tuple, list, range)):
        return True
    return isinstance(value, (np.ndarray, Tensor)) and value.ndim > 0


def as_tensor(
    value: Any, name: str, device: Device = None, dtype: torch.dtype | None = None
) -> Tensor:
    """A tensor to read. Anything else that holds numbers is converted, onto `device` or the CPU."""
    if type(value) is Tensor and not value.is_nested:
        return value
    if isinstance(value, Tensor):
        _require_plain(value, name)
        return value
    require_unmasked(value, name)
    if isinstance(value, np.ndarray) and not is_dynamo_compiling() and not is_shareable(value):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    try:
        tensor = torch.as_tensor(value, dtype=dtype, device="cpu")
        return tensor if device is None else moved_to(tensor, torch.device(device))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as a tensor: {error}") from None


def require_unmasked(value: Any, name: str) -> None:
    """torch reads a NumPy masked array, in a list too, as if its masked entries were data."""
    if isinstance(value, (list, tuple, deque)):
        # One pass over the types spares a list of numbers a call for each of them.
        if is_dynamo_compiling() or not set(map(type, value)) <= {int, float, bool}:
            for item in value:
                require_unmasked(item, name)
    elif is_masked(value):
        raise TypeError(f"{name} {MASK_ADVICE}")


def is_masked(value: Any) -> bool:
    is_subclass = isinstance(value, np.ndarray) and type(value) is not np.ndarray
    return is_subclass and np.ma.is_masked(value)


def moved_to(tensor: Tensor, device: torch.device) -> Tensor:
    """An upload to CUDA does not wait for the stream, except in a graph capture, which it fails:
    a replay would read host memory that has been freed."""
    is_upload = device.type == "cuda" and tensor.is_cpu and not is_dynamo_compiling()
    return tensor.to(
        device, non_blocking=is_upload and not torch.cuda.is_current_stream_capturing()
    )


def as_indices(value: Any, name: str, device: Device = None) -> Tensor:
    indices = as_tensor(value, name, device)
    is_empty_list = isinstance(value, (tuple, list, range)) and indices.numel() == 0
    return indices.long() if is_empty_list else indices


def as_perm(perm: TensorLike, device: Device = None) -> Tensor:
    indices = as_indices(perm, "perm", device)
    if indices.ndim == 0:
        raise ValueError("perm must have at least one dim")
    return indices


def as_writable_tensor(value: Any, name: str) -> Tensor:
    """A tensor over the caller's own memory."""
    if isinstance(value, np.ndarray):
        if not is_shareable(value):
            raise ValueError(
                f"{name} cannot be written in place: the array is read-only, reversed, "
                "byte-swapped or part of a record"
            )
        return as_tensor(value, name)
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is written in place, so it must be a tensor or a NumPy array, "
            f"not {type(value).__name__}"
        )
    return as_tensor(value, name)


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "placements")  # importing the class itself takes a second


def is_shareable(array: npt.NDArray[Any]) -> bool:
    return (
        array.flags.writeable
        and array.dtype.isnative
        and all(stride >= 0 and stride % max(array.itemsize, 1) == 0 for stride in array.strides)
    )


def _require_plain(tensor: Tensor, name: str) -> None:
    if tensor.is_nested:
        raise ValueError(f"{name} must not be a nested tensor; pad it first")
    if is_dtensor(tensor) or hasattr(tensor, "local_shards"):
        raise ValueError(
            f"{name} must not be a sharded tensor; gather it first, or shuffle a DTensor where it "
            "lies with shuffle_weights_"
        )
    if isinstance(tensor, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)):
        raise ValueError(f"{name} is not initialised yet; run the module once first")
