"""The derivative ops' rules for autograd, torch.func, fake tensors and devices without kernels.

The kernels serve plain calls and one backward pass. Whatever asks for more (a second backward,
forward-mode AD, a torch.func transform) gets the same mathematics in plain torch ops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batchops._derivatives import interpret
from batchops._derivatives.encoding import decode, keep_results
from batchops._native import ops
from batchops._op_rules import is_transformed

Tensors = Sequence[Tensor]

# The builtins behind the ops skip a Python frame, which shows at batch 1.
_derivatives_kernel = ops.derivatives.default._op
_backward_kernel = ops.derivatives_backward.default._op
_parameter_jacobian_kernel = ops.parameter_jacobian.default._op
_parameter_backward_kernel = ops.parameter_jacobian_backward.default._op
_below_autograd = torch._C._AutoDispatchBelowAutograd


def _like_the_kernels(compute: Callable[..., Tensors]) -> Callable[..., list[Tensor]]:
    """Makes `compute` ignore autocast, and work in float32 on half types."""

    def widen(tensors: Tensors) -> Tensors:
        return [tensor.float() if tensor.dtype.itemsize == 2 else tensor for tensor in tensors]

    @functools.wraps(compute)
    def wrapper(text: str, inputs: Tensors, parameters: Tensors, *rest: Any) -> list[Tensor]:
        dtypes = {tensor.dtype for tensor in (*inputs, *parameters)}
        if len(dtypes) != 1 or not inputs[0].is_floating_point():
            raise ValueError(f"inputs and parameters must share one floating dtype: got {dtypes}")
        with torch._C._DisableAutocast():
            results = compute(text, widen(inputs), widen(parameters), *rest)
        return [result.to(inputs[0].dtype) for result in results]

    return wrapper


@_like_the_kernels
def _plain_derivatives(text: str, inputs: Tensors, parameters: Tensors) -> Tensors:
    return interpret.differentiate(*decode(text), inputs, parameters)


@_like_the_kernels
def _plain_parameter_jacobian(
    text: str, inputs: Tensors, parameters: Tensors, chosen: Sequence[int]
) -> Tensors:
    program, request = decode(text)
    return interpret.differentiate_parameters(program, request.outputs, inputs, parameters, chosen)


def _plain_backward(
    text: str, inputs: Tensors, parameters: Tensors, gradients: Tensors, chosen: Sequence[int]
) -> Tensors:
    count = len(inputs)
    return interpret.pull_back(
        lambda tensors: _plain_derivatives(text, tensors[:count], tensors[count:]),
        [*inputs, *parameters],
        gradients,
        chosen,
    )


def _plain_parameter_backward(
    text: str,
    inputs: Tensors,
    parameters: Tensors,
    gradients: Tensors,
    chosen: Sequence[int],
    jacobians: Sequence[int],
) -> Tensors:
    count = len(inputs)
    return interpret.pull_back(
        lambda both: _plain_parameter_jacobian(text, both[:count], both[count:], jacobians),
        [*inputs, *parameters],
        gradients,
        chosen,
    )


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_cuda or tensor.is_mps


def _beyond_the_kernels(inputs: Tensors) -> bool:
    return is_transformed() or (len(inputs) > 0 and not has_kernels(inputs[0]))


def _records_graph(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def _beyond_one_backward(inputs: Tensors, parameters: Tensors, gradients: Tensors) -> bool:
    return (
        _beyond_the_kernels(inputs)
        or _records_graph(*inputs, *parameters, *gradients)
        or any(map(torch._C._functorch.is_legacy_batchedtensor, gradients))
    )


def _needed(ctx: Any) -> list[int]:
    return [index for index, need in enumerate(ctx.needs_input_grad[1:]) if need]


def _spread(ctx: Any, gradients: Tensors) -> tuple[Tensor | None, ...]:
    remaining = iter(gradients)
    return tuple([next(remaining) if need else None for need in ctx.needs_input_grad])


class _Derivatives(torch.autograd.Function):
    """Saves only its arguments: the backward kernel recomputes each tile, so memory stays flat."""

    @staticmethod
    def forward(ctx: Any, call: tuple[str, Tensors, Tensors], *tensors: Tensor) -> Tensors:
        ctx.text, ctx.input_count = call[0], len(call[1])
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        with _below_autograd():
            return tuple(_derivatives_kernel(*call))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, count = ctx.saved_tensors, ctx.input_count
        given = [gradient for gradient in gradients if gradient is not None]
        text = ctx.text
        if len(given) < len(gradients):
            text = keep_results(text, [gradient is not None for gradient in gradients])
        return _spread(ctx, _backward(text, tensors[:count], tensors[count:], given, _needed(ctx)))


# Function.apply spends microseconds preparing for torch.func, which never gets this far.
_record_derivatives = super(torch.autograd.Function, _Derivatives).apply  # type: ignore[misc]


def derivatives(text: str, inputs: Tensors, parameters: Tensors) -> Tensors:
    """ops.derivatives, without the trip through the dispatcher to get back here."""
    results: Tensors
    if _beyond_the_kernels(inputs):
        results = _plain_derivatives(text, inputs, parameters)
    elif _records_graph(*inputs, *parameters):
        results = _record_derivatives((text, inputs, parameters), *inputs, *parameters)
    else:
        with _below_autograd():
            results = _derivatives_kernel(text, inputs, parameters)
    return results


def _backward(
    text: str, inputs: Tensors, parameters: Tensors, gradients: Tensors, chosen: Sequence[int]
) -> Tensors:
    if _beyond_one_backward(inputs, parameters, gradients):
        return _plain_backward(text, inputs, parameters, gradients, chosen)
    with _below_autograd():
        parts: Tensors = _backward_kernel(text, inputs, parameters, gradients, chosen)
    return parts


class _ParameterJacobian(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[str, Tensors, Tensors, Sequence[int]], *tensors: Tensor
    ) -> Tensors:
        ctx.text, ctx.input_count, ctx.chosen = call[0], len(call[1]), call[3]
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        with _below_autograd():
            return tuple(_parameter_jacobian_kernel(*call))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, count = ctx.saved_tensors, ctx.input_count
        given = {i: each for i, each in zip(ctx.chosen, gradients, strict=True) if each is not None}
        call = ctx.text, tensors[:count], tensors[count:], list(given.values())
        return _spread(ctx, _parameter_backward(*call, _needed(ctx), list(given)))


_record_parameter_jacobian = super(torch.autograd.Function, _ParameterJacobian).apply  # type: ignore[misc]


def _parameter_backward(
    text: str, inputs: Tensors, parameters: Tensors, gradients: Tensors, *numbers: Sequence[int]
) -> Tensors:
    if _beyond_one_backward(inputs, parameters, gradients) or not all(x.is_cpu for x in inputs):
        return _plain_parameter_backward(text, inputs, parameters, gradients, *numbers)
    with _below_autograd():
        parts: Tensors = _parameter_backward_kernel(text, inputs, parameters, gradients, *numbers)
    return parts


def parameter_jacobian(
    text: str, inputs: Tensors, parameters: Tensors, chosen: Sequence[int]
) -> Tensors:
    call = text, inputs, parameters, chosen
    results: Tensors
    if _beyond_the_kernels(inputs):
        results = _plain_parameter_jacobian(*call)
    elif _records_graph(*inputs, *parameters):
        results = _record_parameter_jacobian(call, *inputs, *parameters)
    else:
        with _below_autograd():
            results = _parameter_jacobian_kernel(*call)
    return results


def _fake_derivatives(text: str, inputs: Tensors, parameters: Tensors) -> Tensors:
    request = decode(text)[1]
    return [
        inputs[0].new_empty((*inputs[0].shape[:-1], *request.shape_of(name)))
        for name in request.want
    ]


def _fake_backward(
    text: str,
    inputs: Tensors,
    parameters: Tensors,
    gradients: Tensors,
    chosen: Sequence[int],
    *_: Any,
) -> Tensors:
    tensors = [*inputs, *parameters]
    return [inputs[0].new_empty(tensors[index].shape) for index in chosen]


def _fake_parameter_jacobian(
    text: str, inputs: Tensors, parameters: Tensors, chosen: Sequence[int]
) -> Tensors:
    lead = (*inputs[0].shape[:-1], len(decode(text)[1].outputs))
    return [inputs[0].new_empty((*lead, *parameters[index].shape)) for index in chosen]


_library = torch.library.Library("batchops", "FRAGMENT")


def _register(
    name: str,
    fake: Callable[..., Tensors],
    recorded: Callable[..., Tensors],
    plain: Callable[..., Tensors],
) -> None:
    torch.library.register_fake(f"batchops::{name}", fake, lib=_library)
    _library.impl(name, recorded, "Autograd")
    # This key is entered before any torch.func transform, so it serves vmap, grad and jvp alike.
    _library.impl(name, plain, "FuncTorchDynamicLayerFrontMode")
    _library.impl(name, plain, "XPU")


_register("derivatives", _fake_derivatives, derivatives, _plain_derivatives)
_register("derivatives_backward", _fake_backward, _backward, _plain_backward)
_register(
    "parameter_jacobian", _fake_parameter_jacobian, parameter_jacobian, _plain_parameter_jacobian
)
_register(
    "parameter_jacobian_backward", _fake_backward, _parameter_backward, _plain_parameter_backward
)
