"""Sends several tensors to a device as one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.types import Device


def move_together(tensors: Sequence[Tensor], device: Device) -> list[Tensor]:
    """Each tensor on `device`. From the CPU they travel as one buffer."""
    target = torch.device("cpu" if device is None else device)
    if target.type == "cpu" or not tensors or any(map(_travels_alone, tensors)):
        return [tensor.to(target) for tensor in tensors]
    # From pinned memory, the copy need not wait for the kernels already queued.
    is_cuda = target.type == "cuda"
    return unpacked(staged(tensors, pinned=is_cuda).to(target, non_blocking=is_cuda), tensors)


def staged(tensors: Sequence[Tensor], pinned: bool) -> Tensor:
    words = sum(map(_words, tensors))
    buffer = torch.empty(words, dtype=torch.int64, device="cpu", pin_memory=pinned)
    for view, tensor in zip(_views_of(buffer, tensors), tensors, strict=True):
        view.copy_(tensor)
    return buffer


def unpacked(buffer: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    # Plain views share a version counter, so editing the labels would fail the backward pass
    # through the ids. torch.save refuses views of one buffer in several dtypes.
    views = _views_of(buffer, tensors)
    return [view.data if view.dtype is buffer.dtype else view.clone() for view in views]


def _views_of(buffer: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = buffer.split_with_sizes([_words(tensor) for tensor in tensors])
    return [
        part.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
        for part, tensor in zip(parts, tensors, strict=True)
    ]


def _words(tensor: Tensor) -> int:
    """Whole pairs of int64 words, so that the next tensor is aligned whatever its dtype."""
    return (tensor.numel() * tensor.element_size() + 15) // 16 * 2


def _travels_alone(tensor: Tensor) -> bool:
    return not tensor.is_cpu or tensor.requires_grad
