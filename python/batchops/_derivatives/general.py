"""Per-sample derivatives of any model, by torch.func or by plain autograd.

The model always sees the whole batch, as its author meant, so it may index the batch dim, branch,
or hold tensors with a row for each sample. Samples are independent, so one pass serves them all.
Only reverse mode is used: in torch it is the faster, and the one that every op supports.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp, vmap

from batchops._derivatives.once import RefuseBackward, explain_opaque
from batchops._derivatives.program import Request
from batchops._derivatives.repairs import Repairs

TensorMap = Callable[[Tensor], Tensor]

MODEL_LOCK = threading.RLock()  # held while a model or the compiler is changed for a moment


@dataclass(frozen=True)
class Method:
    """How a model can be differentiated."""

    transforms: bool = True  # by torch.func, or else by plain autograd
    inexact: bool = True  # whether some of its ops must be replaced by plain forms
    mended: bool = False  # whether its graph must be mended
    compiled: bool = False  # whether it calls something that torch.compile returned
    opaque: str | None = None  # a custom function in it that is differentiable only once

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """What the model must run under."""
        repairs = Repairs() if self.inexact or self.mended else contextlib.nullcontext()
        with uncompiled(self.compiled), repairs:
            yield


@contextlib.contextmanager
def uncompiled(needed: bool) -> Iterator[None]:
    """Runs compiled functions as they were written, since they are differentiable only once."""
    if not needed:
        yield
        return
    with MODEL_LOCK, torch.compiler.set_stance("force_eager"):
        yield


@contextlib.contextmanager
def differentiable() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def widen_under_autocast(result: Tensor) -> Tensor:
    if result.is_meta or not torch.is_autocast_enabled(result.device.type):
        return result
    return result.to(torch.promote_types(result.dtype, torch.float32))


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


def on_columns(model: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[TensorMap, Tensor]:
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


def pullback(function: TensorMap, x: Tensor, probing: bool = False) -> tuple[Tensor, TensorMap]:
    """Like vjp, but by plain autograd where possible, which takes any autograd.Function."""
    if torch._C._are_functorch_transforms_active():
        y, transformed = vjp(function, x)  # type: ignore[misc]
        return y, lambda cotangent: transformed(cotangent)[0]
    offset = torch.zeros_like(x, requires_grad=True)
    y = function(x + offset)

    def pull(cotangent: Tensor) -> Tensor:
        gradient = None
        if y.requires_grad:
            (gradient,) = torch.autograd.grad(
                y, offset, cotangent, retain_graph=True, create_graph=not probing, allow_unused=True
            )
        return torch.zeros_like(x) if gradient is None else gradient

    return y, pull


def _basis(like: Tensor, columns: Sequence[int]) -> Tensor:
    identity = torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
    return _take(identity, columns).mT


def _take(tensor: Tensor, columns: Sequence[int]) -> Tensor:
    return tensor if tuple(columns) == tuple(range(tensor.shape[-1])) else tensor[..., columns]


# These give the value and the Jacobian, [*batch, out - skip, wrt], of all but `skip` outputs.
Rows = Callable[[TensorMap, Tensor, Sequence[int], int], tuple[Tensor, Tensor]]


def _rows_by_vmap(f: TensorMap, x: Tensor, wrt: Sequence[int], skip: int) -> tuple[Tensor, Tensor]:
    y, pull = vjp(f, x)[:2]
    if y.shape[-1] - skip > 2 * len(wrt):  # the pullback's own pullback pushes tangents forward
        push = vjp(lambda cotangent: pull(cotangent)[0], torch.zeros_like(y))[1]
        columns = vmap(lambda e: push(e.expand_as(x))[0])(_basis(x, wrt))
        return y, columns.movedim(0, -1)[..., skip:, :]
    seeds = _basis(y, range(skip, y.shape[-1]))
    return y, _take(vmap(lambda e: pull(e.expand_as(y))[0])(seeds).movedim(0, -2), wrt)


def _rows_by_loop(f: TensorMap, x: Tensor, wrt: Sequence[int], skip: int) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        y, pull = pullback(f, x)
        seeds = _basis(y, range(skip, y.shape[-1]))
        return y, _take(torch.stack([pull(e.expand_as(y)) for e in seeds], -2), wrt)


def _by_rows(
    rows: Rows, function: TensorMap, x: Tensor, request: Request, order: int
) -> dict[str, Tensor]:
    def packed(x: Tensor) -> Tensor:
        y, jacobian = rows(function, x, request.wrt, 0)
        return torch.cat([y, jacobian.flatten(-2)], -1)

    if order == 1:
        return dict(zip(("value", "jacobian"), rows(function, x, request.wrt, 0), strict=True))
    shape = len(request.outputs), len(request.wrt)
    both, hessian = rows(packed, x, request.wrt, shape[0])
    y, jacobian = both[..., : shape[0]], both[..., shape[0] :].unflatten(-1, shape)
    return {"value": y, "jacobian": jacobian, "hessian": hessian.unflatten(-2, shape)}


def _order(request: Request) -> int:
    return 1 if {"value", "jacobian", "divergence"}.issuperset(request.want) else 2


def _derive(function: TensorMap, x: Tensor, request: Request, method: Method) -> dict[str, Tensor]:
    if request.want == ("value",):
        return {"value": function(x)}
    order = _order(request)
    # torch.func lacks rules for some ops, and will not run under checkpointing.
    if method.transforms:
        with contextlib.suppress(RuntimeError):
            return _by_rows(_rows_by_vmap, function, x, request, order)
    return _by_rows(_rows_by_loop, function, x, request, order)


def differentiate_model(
    model: Callable[..., Any], inputs: Sequence[Tensor], request: Request, method: Method
) -> list[Tensor]:
    """One result for each name in `request.want`."""
    wanted, tracked = request.want, torch.is_grad_enabled()
    if method.opaque and _order(request) == 2:
        raise ValueError(explain_opaque(method.opaque, "a second derivative"))
    if not (tracked or torch._C._are_functorch_transforms_active()) and _order(request) == 1:
        method = replace(method, inexact=False)  # torch's own ops are right this far, and faster
    with torch.inference_mode(False), torch.set_grad_enabled(tracked):
        whole, x = on_columns(model, inputs)

        def function(x: Tensor) -> Tensor:
            with method.context():
                y = whole(x)
            return _take(y, request.outputs)

        found = _derive(function, x, request, method)
        if method.opaque and "jacobian" in found:
            found["jacobian"] = RefuseBackward.apply(found["jacobian"], method.opaque)
        if "hessian" in found:
            found["hessian_diagonal"] = found["hessian"].diagonal(0, -2, -1)
        if "laplacian" in wanted:
            found["laplacian"] = found["hessian_diagonal"].sum(-1)
        if "divergence" in wanted:
            found["divergence"] = found["jacobian"].diagonal(0, -2, -1).sum(-1)
        results = [widen_under_autocast(found[name]).contiguous() for name in request.want]
    return results if tracked else [result.detach() for result in results]
