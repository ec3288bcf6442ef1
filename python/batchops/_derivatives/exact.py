"""Plain forms of the torch ops whose higher derivatives are wrong or missing in torch.

The fused normalisations treat their saved statistics as constants in their higher derivatives,
which training on a Laplacian needs, and fused attention, cdist and hardsigmoid have no second
derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def _normalise(
    x: Tensor, dims: tuple[int, ...], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(dims, keepdim=True)
    y = centred * (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    if input.shape[-len(normalized_shape) :] != tuple(normalized_shape):
        return torch.layer_norm(input, normalized_shape, weight, bias, eps)  # for its error
    return _normalise(input, tuple(range(-len(normalized_shape), 0)), weight, bias, eps)


def _instance_norm(input: Tensor, **options: Any) -> Tensor:
    if not options["use_input_stats"]:
        return functional.instance_norm(input, **options)
    shape = (-1, *[1] * (input.ndim - 2))
    weight, bias = (t if t is None else t.view(shape) for t in (options["weight"], options["bias"]))
    return _normalise(input, tuple(range(2, input.ndim)), weight, bias, options["eps"])


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]
    squares = v.to(torch.promote_types(v.dtype, torch.float32)).square()
    return (v * (g * (squares.sum(others, keepdim=True) if others else squares).rsqrt())).to(
        v.dtype
    )


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    distances: Tensor = torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    return distances


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    y = functional.relu6(input + 3) / 6
    return input.copy_(y) if inplace else y


def _with_plain_attention(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            return function(*args, **kwargs)

    return call


_ATTENTION = (functional.scaled_dot_product_attention, functional.multi_head_attention_forward)
EXACT: dict[object, Callable[..., Any]] = {
    functional.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    functional.instance_norm: _instance_norm,
    Tensor.requires_grad.__set__: Tensor.requires_grad_,  # type: ignore[attr-defined]
    torch.cdist: _cdist,
    functional.hardsigmoid: _hardsigmoid,
    torch._weight_norm: _weight_norm,
    **{function: _with_plain_attention(function) for function in _ATTENTION},
}
# Even the first derivatives of these are off: cdist's under vmap, and hardsigmoid's in float64.
ALWAYS_REPLACED = (torch.cdist, functional.hardsigmoid)
