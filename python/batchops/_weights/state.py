"""Reads the named tensors of a module or a mapping, and checks that a write would reach them."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from batchops._arguments import as_writable_tensor, is_dtensor, is_shareable
from batchops._permutations.memory import PLAIN_TYPES, first_of_each_tie, is_wrapper

Model = nn.Module | Mapping[str, Any]
State = dict[str, Any]

_IN_TORCH = "?bBhHiIlLqefdFD"  # the NumPy dtypes that a tensor can have


def read_state(model: Any) -> State:
    if isinstance(model, nn.Module):
        # torch 2.11 cannot trace the dict that it would make itself.
        made_here: dict[str, Any] = {"destination": {}} if is_compiling() else {}
        state: State = model.state_dict(keep_vars=True, **made_here)
        return state
    if not isinstance(model, Mapping):
        raise TypeError(
            f"model_or_state_dict must be a module or a mapping, not {type(model).__name__}"
        )
    for name in model:
        if not isinstance(name, str):
            raise TypeError(f"the keys of a state dict must be strings, but one is {name!r}")
    return dict(model)


def has_two_dims(value: Any) -> bool:
    """Whether it is a tensor or array of two or more dims, or a placeholder for one."""
    if type(value) in PLAIN_TYPES and (value.ndim > 1 or value.numel() > 0):
        return value.ndim > 1  # type: ignore[no-any-return]
    if isinstance(value, (nn.UninitializedParameter, nn.UninitializedBuffer)):
        return isinstance(value, nn.UninitializedParameter)
    if isinstance(value, Tensor):
        return value.ndim >= 2 or (value.numel() == 0 and len(getattr(value, "ds_shape", ())) >= 2)
    return isinstance(rank := getattr(value, "ndim", 0), int) and rank >= 2


def readable_tensors(state: State) -> dict[str, Tensor]:
    """Whatever could be tied to a weight, as tensors over the same memory."""
    tensors = {}
    for name, value in state.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif (
            isinstance(value, np.ndarray) and value.dtype.char in _IN_TORCH and is_shareable(value)
        ):
            tensors[name] = torch.from_numpy(value)
    return tensors


def writable_tensors(model: Model, state: State, names: Collection[str]) -> dict[str, Tensor]:
    """The named values, as tensors through which the model's own weights can be written."""
    tensors = {name: _as_weight(state[name], name) for name in names}
    _require_loaded(model, tensors)
    if isinstance(model, nn.Module):
        _require_held_by_module(model, tensors)
    elif type(model) not in (dict, OrderedDict):
        _require_held_by_mapping(model, tensors)
    return tensors


def left_alone(model: Model, state: State, shuffled: set[str]) -> list[str]:
    """The parameters of two or more dims that were not shuffled. A mapping has only parameters."""
    taken = {id(state[name]) for name in shuffled}
    values: Iterable[tuple[str, Any]] = state.items()
    if isinstance(model, nn.Module):
        # Naming the parameters is slow, so it waits until one is known to be left.
        left = [
            tensor
            for module in model.modules()
            for tensor in module._parameters.values()
            if tensor is not None and id(tensor) not in taken and has_two_dims(tensor)
        ]
        values = model.named_parameters(remove_duplicate=False) if left else []
    return [
        name
        for name, value in values
        if name not in shuffled and has_two_dims(value) and id(value) not in taken
    ]


def _as_weight(value: Any, name: str) -> Tensor:
    if type(value) in PLAIN_TYPES and not value.is_nested:
        return value  # type: ignore[no-any-return]
    is_sharded = isinstance(value, Tensor) and is_dtensor(value)
    tensor: Tensor = value if is_sharded else as_writable_tensor(value, name)
    if not is_compiling():
        held = tensor.to_local() if is_sharded else tensor  # type: ignore[attr-defined]
        if is_wrapper(held) and hasattr(held, "__tensor_flatten__"):
            raise ValueError(
                f"{name} is a {type(held).__name__}, which packs its values into other tensors; "
                "shuffle the model before it is quantized or converted"
            )
    return tensor


def _require_loaded(model: Model, tensors: dict[str, Tensor]) -> None:
    """Meta tensors are let through only as a trial of shapes, which no model stands behind."""
    absent = [
        name
        for name, tensor in tensors.items()
        if tensor.is_meta or (tensor.ndim < 2 and has_two_dims(tensor))  # DeepSpeed's placeholder
    ]
    if not absent:
        return
    is_of_a_model = isinstance(model, nn.Module) or hasattr(model, "_metadata")
    if is_of_a_model or not all(
        type(t) is not nn.Parameter and t.is_meta for t in tensors.values()
    ):
        place = "on meta" if tensors[absent[0]].is_meta else "a placeholder"
        raise ValueError(
            f"{absent[0]} is {place}, so its values are offloaded or not loaded yet; "
            "shuffle the model after loading it and before offloading it, or shuffle its checkpoint"
        )


def _require_held_by_module(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """A state-dict hook may hand out copies, and shuffling those would change nothing."""
    held = [
        tensor
        for module in model.modules()  # three times as fast as parameters() and buffers()
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None
    ]
    known = {id(tensor) for tensor in held}
    others = [name for name, tensor in tensors.items() if id(tensor) not in known]
    if not others:
        return
    firsts = first_of_each_tie([*held, *(tensors[name] for name in others)])
    for name, first in zip(others, firsts[len(held) :], strict=True):
        if first >= len(held):
            raise ValueError(
                f"state_dict() holds a copy of {name}; shuffle that dict and load it back"
            )


def _require_held_by_mapping(mapping: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    """A mapping over a file, as from `np.load`, reads a new copy at each look-up."""
    if is_dynamo_compiling():
        return
    for name, tensor in tensors.items():
        again = mapping[name]
        if again is not tensor and first_of_each_tie([tensor, _as_weight(again, name)])[1]:
            raise ValueError(
                f"this {type(mapping).__name__} hands out a new copy of {name} each time; "
                "read it into a dict, shuffle that, and save it again"
            )
