"""Shuffling every weight of a model in one call."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from batchops._arguments import as_writable_tensor
from batchops._permutations import in_place
from batchops._random import draw_key

LinearMode = Literal["unit", "tensor", "rows", "columns"]


def shuffle_weights_(
    model_or_state_dict: nn.Module | Mapping[str, Any],
    *,
    conv: Literal["kernel"] | LinearMode = "kernel",
    linear: LinearMode = "tensor",
    select: Callable[[str, Tensor], bool] | None = None,
    inverse: bool = False,
    generator: torch.Generator | None = None,
    seed: int | None = None,
) -> list[str]:
    """Shuffle a model's weights in place, and return the names of the tensors shuffled.

    Args:
        model_or_state_dict: Either gives the same result, since each tensor's permutation
            depends on the seed and its name.
        conv: What to permute in a convolution: the entries of each "kernel", of each output
            "unit" or of the whole "tensor", or its "rows" or "columns" (dim 0 or 1).
        linear: The same for every other tensor, 1x1 convolutions included.
        select: Which tensors to take. By default, those of two or more dims with "weight" in
            their name.
        inverse: Undo the shuffle that the same seed makes.
        generator: Where to draw the seed from. By default, torch's global generator.
        seed: A 64-bit integer to use in place of a generator.
    """
    for argument, mode in (("conv", conv), ("linear", linear)):
        if not isinstance(mode, str):
            raise TypeError(f"{argument} must be the name of a mode, but is {mode!r}")
    chosen = _choose(model_or_state_dict, select)
    ties = _ties(chosen)
    # Sorted names make the result independent of the order of a saved state dict.
    names = sorted([min(tied) for tied in ties])
    weights = [chosen[name] for name in names]
    key = draw_key(generator, seed, weights[0].device if weights else "cpu")
    in_place.shuffle_weights_(weights, key, names, conv, linear, inverse)
    return [tied[0] for tied in ties]


def _is_weight(name: str, tensor: Tensor) -> bool:
    return "weight" in name and (isinstance(tensor, nn.UninitializedParameter) or tensor.ndim >= 2)


def _choose(model: Any, select: Callable[[str, Tensor], bool] | None) -> dict[str, Tensor]:
    if isinstance(model, nn.Module):
        # torch 2.11 cannot trace the dict that it would make itself.
        made_here: dict[str, Any] = {"destination": {}} if torch.compiler.is_compiling() else {}
        state = model.state_dict(keep_vars=True, **made_here)
    elif isinstance(model, Mapping):
        state = dict(model)
    else:
        raise TypeError(
            f"model_or_state_dict must be a module or a mapping, not {type(model).__name__}"
        )
    chosen = {}
    for name, value in state.items():
        if not isinstance(name, str):
            raise TypeError(f"the keys of a state dict must be strings, but one is {name!r}")
        if isinstance(value, (Tensor, np.ndarray)) and (select or _is_weight)(name, value):  # type: ignore[arg-type]
            chosen[name] = as_writable_tensor(value, name)
        elif isinstance(value, tuple) and any(getattr(each, "is_quantized", 0) for each in value):
            if select is None:
                raise ValueError(f"{name} holds quantized weights, which cannot be shuffled")
        elif (
            isinstance(value, (Mapping, nn.Module))
            and not isinstance(model, nn.Module)
            and _choose(value, select)
        ):
            raise ValueError(f"{name!r} holds a nested state dict or module; pass that one instead")
    if isinstance(model, nn.Module):
        _require_live(model, chosen)
    return chosen


def _require_live(model: nn.Module, chosen: dict[str, Tensor]) -> None:
    """A state-dict hook may hand out copies, and shuffling those would change nothing."""
    live = [
        tensor
        for module in model.modules()  # three times as fast as parameters() and buffers()
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None
    ]
    known = {id(tensor) for tensor in live}
    for name, weight in chosen.items():
        if id(weight) not in known and _memory_of(weight) not in map(_memory_of, live):
            raise ValueError(
                f"state_dict() holds a copy of {name}; shuffle that dict and load it back"
            )


def _ties(weights: dict[str, Tensor]) -> list[list[str]]:
    """The names, grouped by the memory that they cover."""
    if not torch.compiler.is_compiling():
        starts = {each.data_ptr() for each in weights.values() if each.layout == torch.strided}
        if len(starts) == len(weights):
            return [[name] for name in weights]
    ties: dict[Hashable, list[str]] = {}
    for name, weight in weights.items():
        ties.setdefault(_memory_of(weight), []).append(name)
    return list(ties.values())


def _memory_of(tensor: Tensor) -> Hashable:
    """Equal for tensors that cover the same memory, such as a weight and its transpose."""
    has_address = tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() > 0
    if torch.compiler.is_compiling() or not has_address:  # the op finds ties again when it runs
        return id(tensor)
    span = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    # On MPS, data_ptr() is an offset added to a handle, so equal values need not be one place.
    buffer = tensor.untyped_storage().data_ptr() if tensor.is_mps else None
    return tensor.device, buffer, tensor.data_ptr(), span, tensor.numel()
