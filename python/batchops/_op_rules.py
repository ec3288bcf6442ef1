"""What the autograd, fake and vmap rules of all ops share."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

Mapped = tuple[int | None, ...]
Result = TypeVar("Result")

_library = torch.library.Library("batchops", "IMPL")


def is_transformed() -> bool:
    """Whether forward-mode AD or a torch.func transform may be watching the tensors."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def call_below_autograd(op: Callable[..., Result], *arguments: Any) -> Result:
    """Skips the op's own autograd rule, a trip through Python that outweighs a small kernel."""
    if is_dynamo_compiling():
        return op(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def register_differentiable(name: str, function: Callable[..., Any]) -> None:
    """Sends traced graphs and direct calls of an op to the function that eager calls use."""
    _library.impl(name, function, "Autograd")
    # This key is entered before any torch.func transform, so one function can serve them all.
    _library.impl(name, function, "FuncTorchDynamicLayerFrontMode")


def pass_through(names: Iterable[str], *keys: str) -> None:
    """Lets calls of these ops fall through these dispatch keys."""
    for name, key in product(names, keys):
        _library.impl(name, torch.library.fallthrough_kernel, key)


def in_front(tensor: Tensor, mapped: int | None, size: int) -> Tensor:
    """The tensor with vmap's dim first, whether or not it is mapped."""
    return tensor.expand(size, *tensor.shape) if mapped is None else tensor.movedim(mapped, 0)


def require_one_device(**tensors: Tensor | None) -> None:
    """One meta tensor among real ones calls the fake rule, which would silently do nothing."""
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"all tensors must be on one device, but {places}")
