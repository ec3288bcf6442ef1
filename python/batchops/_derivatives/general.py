"""Per-sample derivatives of any model, by torch.func or by plain autograd.

The model always sees the whole batch, as its author meant, so it may index the batch dim, branch,
or hold tensors with a row for each sample. Samples are independent, so one tangent moves them all.
"""

import contextlib
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import jvp, vjp, vmap

from batchops._derivatives.program import Request

Function = Callable[[Tensor], Tensor]


class Method(enum.Enum):
    FUNC = "torch.func"
    AUTOGRAD = "autograd"


@contextlib.contextmanager
def differentiable() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def join_outputs(output: Any, batch: Sequence[int]) -> Tensor:
    """Whatever a model returns, as [*batch, out]."""
    parts = []
    for part in output if isinstance(output, (tuple, list)) and output else [output]:
        if not isinstance(part, Tensor) or not part.is_floating_point():
            found = part.dtype if isinstance(part, Tensor) else type(part).__name__
            raise TypeError(f"model must return floating-point tensors, but returned {found}")
        if part.shape[: len(batch)] == batch:
            width = math.prod(part.shape[len(batch) :])
        elif math.prod(batch) == 1:  # squeezed away
            width = part.numel()
        else:
            raise ValueError(
                f"model must return a row for each sample, but for a batch of shape {list(batch)}"
                f" it returned shape {list(part.shape)}; does it reduce over the batch?"
            )
        parts.append(part if part.shape == (*batch, width) else part.reshape(*batch, width))
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def on_columns(model: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Function, Tensor]:
    """The model as a function of one [*batch, in] tensor, and that tensor."""
    widths, dtypes = [x.shape[-1] for x in inputs], [x.dtype for x in inputs]

    def function(x: Tensor) -> Tensor:
        pieces = x.split(widths, -1) if len(widths) > 1 else [x]
        copies = [  # the model may write to them or view them
            piece.to(dtype, copy=True, memory_format=torch.contiguous_format)
            for piece, dtype in zip(pieces, dtypes, strict=True)
        ]
        return join_outputs(model(*copies), x.shape[:-1])

    return function, torch.cat(list(inputs), -1)


def pullback(function: Function, x: Tensor, create_graph: bool = True) -> tuple[Tensor, Function]:
    """Like vjp, but by plain autograd where possible, which takes any autograd.Function."""
    if torch._C._are_functorch_transforms_active():
        y, transformed = vjp(function, x)  # type: ignore[misc]
        return y, lambda cotangent: transformed(cotangent)[0]
    offset = torch.zeros_like(x, requires_grad=True)
    y = function(x + offset)

    def pull(cotangent: Tensor) -> Tensor:
        if not y.requires_grad:
            return torch.zeros_like(x)
        # A scalar output spares autograd.grad its shape checks, which import sympy.
        (gradient,) = torch.autograd.grad(
            (y * cotangent).sum(),
            offset,
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
        return torch.zeros_like(x) if gradient is None else gradient

    return y, pull


def _basis(like: Tensor, columns: Sequence[int]) -> Tensor:
    identity = torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
    return _take(identity, columns).mT


def _take(tensor: Tensor, columns: Sequence[int]) -> Tensor:
    return tensor if tuple(columns) == tuple(range(tensor.shape[-1])) else tensor[..., columns]


def _by_func(function: Function, x: Tensor, request: Request, order: int) -> dict[str, Tensor]:
    directions = _basis(x, request.wrt)

    def along(f: Callable[[Tensor], Any], x: Tensor, direction: Tensor) -> Any:
        return jvp(f, (x,), (direction.expand_as(x),))

    def first(x: Tensor) -> tuple[Tensor, Tensor]:
        if len(request.wrt) <= len(request.outputs):
            return vmap(lambda e: along(function, x, e), out_dims=(None, -1))(directions)  # type: ignore[no-any-return,arg-type]
        y, pull = vjp(function, x)  # type: ignore[misc]
        seeds = _basis(y, range(y.shape[-1]))
        return y, _take(vmap(lambda e: pull(e.expand_as(y))[0], out_dims=-2)(seeds), request.wrt)

    if order == 1:
        return dict(zip(("value", "jacobian"), first(x), strict=True))
    if "hessian" in request.want:
        (y, jacobian), (_, hessian) = vmap(lambda e: along(first, x, e), out_dims=(None, -1))(  # type: ignore[arg-type]
            directions
        )
        return {"value": y, "jacobian": jacobian, "hessian": hessian}

    def twice(e: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (y, slope), (_, curvature) = along(lambda x: along(function, x, e), x, e)
        return y, slope, curvature

    y, jacobian, diagonal = vmap(twice, out_dims=(None, -1, -1))(directions)  # type: ignore[arg-type]
    return {"value": y, "jacobian": jacobian, "hessian_diagonal": diagonal}


def _by_autograd(function: Function, x: Tensor, request: Request, order: int) -> dict[str, Tensor]:
    def rows(f: Function, x: Tensor, skip: int) -> tuple[Tensor, Tensor]:
        y, pull = pullback(f, x)
        seeds = _basis(y, range(skip, y.shape[-1]))
        return y, _take(torch.stack([pull(e.expand_as(y)) for e in seeds], -2), request.wrt)

    def packed(x: Tensor) -> Tensor:
        y, jacobian = rows(function, x, 0)
        return torch.cat([y, jacobian.flatten(-2)], -1)

    if order == 1:
        return dict(zip(("value", "jacobian"), rows(function, x, 0), strict=True))
    shape = len(request.outputs), len(request.wrt)
    both, hessian = rows(packed, x, shape[0])
    y, jacobian = both[..., : shape[0]], both[..., shape[0] :].unflatten(-1, shape)
    return {"value": y, "jacobian": jacobian, "hessian": hessian.unflatten(-2, shape)}


def differentiate_model(
    model: Callable[..., Any], inputs: Sequence[Tensor], request: Request, method: Method
) -> list[Tensor]:
    """One result for each name in `request.want`."""
    wanted, tracked = set(request.want), torch.is_grad_enabled()
    order = 1 if wanted <= {"value", "jacobian", "divergence"} else 2
    with torch.inference_mode(False), torch.set_grad_enabled(tracked):
        whole, x = on_columns(model, inputs)

        def function(x: Tensor) -> Tensor:
            return _take(whole(x), request.outputs)

        found = {"value": function(x)} if wanted == {"value"} else None
        if found is None and method is Method.FUNC:
            # torch.func lacks rules for some ops, and will not run under checkpointing.
            with contextlib.suppress(RuntimeError):
                found = _by_func(function, x, request, order)
        if found is None:
            with torch.enable_grad():
                found = _by_autograd(function, x, request, order)
        if "hessian" in found:
            found["hessian_diagonal"] = found["hessian"].diagonal(0, -2, -1)
        if "laplacian" in wanted:
            found["laplacian"] = found["hessian_diagonal"].sum(-1)
        if "divergence" in wanted:
            found["divergence"] = found["jacobian"].diagonal(0, -2, -1).sum(-1)
        results = [found[name].contiguous() for name in request.want]
    if torch.is_autocast_enabled(x.device.type):
        results = [r.to(torch.promote_types(r.dtype, torch.float32)) for r in results]
    return results if tracked else [result.detach() for result in results]
