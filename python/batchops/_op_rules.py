"""What the autograd, fake and vmap rules of all ops share."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

Mapped = tuple[int | None, ...]


def is_transformed() -> bool:
    """Whether forward-mode AD or a torch.func transform may be watching the tensors."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def in_front(tensor: Tensor, mapped: int | None, size: int) -> Tensor:
    """The tensor with vmap's dim first, whether or not it is mapped."""
    return tensor.expand(size, *tensor.shape) if mapped is None else tensor.movedim(mapped, 0)


def require_one_device(**tensors: Tensor | None) -> None:
    """One meta tensor among real ones calls the fake rule, which would silently do nothing."""
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"all tensors must be on one device, but {places}")
