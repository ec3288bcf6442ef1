"""Custom autograd.Functions whose backward autograd cannot differentiate.

Asked for a second derivative of one, autograd leaves its part out and says nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _nodes(y: Tensor) -> list[Any]:
    found: dict[int, Any] = {}
    waiting = [y.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and id(node) not in found:
            found[id(node)] = node
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(found.values())


def _is_cut(gradient: Tensor | None) -> bool:
    if gradient is None or gradient.is_meta:
        return False
    if gradient.grad_fn is not None:
        return gradient.grad_fn.name() == "torch::autograd::Error"  # left by once_differentiable
    return not gradient.requires_grad and bool(gradient.any())


def find_opaque_backward(y: Tensor, x: Tensor) -> str | None:
    """The name of such a function on the way from `x` to `y`."""
    if torch._C._are_functorch_transforms_active() or not y.requires_grad:
        return None
    names = []

    def watch(node: Any) -> Any:
        def check(sent: Sequence[Tensor | None], received: Sequence[Tensor | None]) -> None:
            if any(g is not None and g.requires_grad for g in received) and any(map(_is_cut, sent)):
                names.append(node._forward_cls.__name__)

        return node.register_hook(check)

    hooks = [watch(node) for node in _nodes(y) if hasattr(node, "_forward_cls")]
    if not hooks:
        return None
    try:
        seed = torch.ones_like(y, requires_grad=True)
        torch.autograd.grad(y, x, seed, create_graph=True, allow_unused=True)
    finally:
        for hook in hooks:
            hook.remove()
    return names[0] if names else None


def explain_opaque(name: str, need: str) -> str:
    return (
        f"model: the backward of {name} is not differentiable, which {need} needs; write it in"
        " torch ops on the saved inputs and outputs, without once_differentiable"
    )


class RefuseBackward(torch.autograd.Function):
    """Passes on a first derivative that was taken through such a function."""

    @staticmethod
    def forward(ctx: Any, derivative: Tensor, name: str) -> Tensor:
        ctx.culprit = name
        return derivative.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise RuntimeError(explain_opaque(ctx.culprit, "training through a derivative"))
