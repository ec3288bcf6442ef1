"""A layer program and its derivatives in plain torch ops.

This serves what the kernels do not: other devices, higher orders and torch.func transforms. The
chain rule is written out because torch.func refuses to run under forward-mode AD or checkpointing.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from batchops._derivatives.program import (
    Activation,
    Add,
    Columns,
    Function,
    Input,
    Linear,
    Multiply,
    Parameter,
    Program,
    Request,
    runs_of,
)

_ACTIVATIONS: dict[Function, Callable[[Tensor, float, float], Tensor]] = {
    Function.TANH: lambda x, a, b: x.tanh(),
    Function.SIGMOID: lambda x, a, b: x.sigmoid(),
    Function.SIN: lambda x, a, b: (a * x).sin(),
    Function.COS: lambda x, a, b: (a * x).cos(),
    Function.SOFTPLUS: lambda x, a, b: functional.softplus(x, a, b),
    Function.SILU: lambda x, a, b: functional.silu(x),
    Function.GELU: lambda x, a, b: functional.gelu(x),
    Function.GELU_TANH: lambda x, a, b: functional.gelu(x, approximate="tanh"),
    Function.RELU: lambda x, a, b: x.relu(),
    Function.LEAKY_RELU: lambda x, a, b: functional.leaky_relu(x, a),
    Function.ELU: lambda x, a, b: b * functional.elu(x, a),
    Function.EXP: lambda x, a, b: x.exp(),
    Function.AFFINE: lambda x, a, b: a * x + b,
    Function.RSQRT: lambda x, a, b: (x.detach().clamp(1e-36, 1e36) if a == 1 else x).rsqrt(),
}


def _slope_and_curvature(step: Activation, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The first two derivatives of an activation whose value at `x` is `y`."""
    function, a, b = step.function, step.a, step.b
    if function == Function.TANH:
        slope = 1 - y * y
        return slope, -2 * y * slope
    if function == Function.SIGMOID:
        slope = y * (1 - y)
        return slope, slope * (1 - 2 * y)
    if function == Function.SIN:
        return a * (a * x).cos(), -a * a * y
    if function == Function.COS:
        return -a * (a * x).sin(), -a * a * y
    if function == Function.SOFTPLUS:
        gate = (a * x).sigmoid()
        return gate.masked_fill(a * x > b, 1), (a * gate * (1 - gate)).masked_fill(a * x >= b, 0)
    if function == Function.SILU:
        gate = x.sigmoid()
        spread = gate * (1 - gate)
        return gate + x * spread, spread * (2 + x * (1 - 2 * gate))
    if function in (Function.GELU, Function.GELU_TANH):
        x = x.clamp(-40, 40)  # both are straight long before, and the powers below stay finite
        if function == Function.GELU:
            density = (-0.5 * x * x).exp() / math.sqrt(2 * math.pi)
            return 0.5 * (-x / math.sqrt(2)).erfc() + x * density, density * (2 - x * x)
        linear = math.sqrt(8 / math.pi)
        cubic = 0.044715 * linear
        gate, rate = (x * (linear + cubic * x * x)).sigmoid(), linear + 3 * cubic * x * x
        spread = gate * (1 - gate)
        bend = rate * rate * (1 - 2 * gate) + 6 * cubic * x
        return gate + x * spread * rate, spread * (2 * rate + x * bend)
    if function == Function.ELU:
        tail = a * b * x.clamp(max=0).exp()
        return tail.masked_fill(x > 0, b), tail.masked_fill(x >= 0, 0)
    if function == Function.EXP:
        return y, y
    if function == Function.RSQRT:
        return (0 * y, 0 * y) if a == 1 else (-0.5 * y**3, 0.75 * y**5)
    slope = torch.full_like(x, 0 if function == Function.RELU else a)
    if function == Function.RELU:
        slope = torch.where(x <= 0, slope, 1)
    elif function == Function.LEAKY_RELU:
        slope = torch.where(x > 0, 1, slope)
    return slope, torch.zeros_like(x)


def _pick_columns(picks: Sequence[tuple[int, int]], steps: Sequence[Tensor]) -> Tensor:
    parts = [steps[step].narrow(-1, first, length) for step, first, length in runs_of(picks)]
    return torch.cat(parts, -1) if parts else steps[0][..., :0]


def _choose(tensor: Tensor, columns: Sequence[int]) -> Tensor:
    return _pick_columns([(0, column) for column in columns], [tensor])


def _basis(columns: Sequence[int], width: int, like: Tensor) -> Tensor:
    """The chosen rows of an identity matrix."""
    positions = torch.arange(width, device=like.device)
    return (_choose(positions, columns)[:, None] == positions).to(like.dtype)


def run_steps(
    program: Program, inputs: Sequence[Tensor], parameters: Sequence[Tensor]
) -> list[Tensor]:
    """Each step's value, [*batch, width]. The last is the model's output."""
    values: list[Tensor] = []
    for step in program:
        if isinstance(step, Input):
            value = inputs[step.index]
        elif isinstance(step, Parameter):
            value = parameters[step.index].expand(*inputs[0].shape[:-1], -1)
        elif isinstance(step, Linear):
            bias = None if step.bias is None else parameters[step.bias]
            value = functional.linear(values[step.source], parameters[step.weight], bias)
        elif isinstance(step, Activation):
            value = _ACTIVATIONS[step.function](values[step.source], step.a, step.b)
        elif isinstance(step, Add):
            value = values[step.left] + values[step.right]
        elif isinstance(step, Multiply):
            value = values[step.left] * values[step.right]
        else:
            value = _pick_columns(step.picks, values)
        values.append(value)
    return values


def _jets(
    program: Program, request: Request, inputs: Sequence[Tensor], parameters: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, with first and second derivatives along a new leading dim.

    The second derivatives are all pairs of `wrt`, only the diagonal, or none, as `want` needs.
    """
    values = run_steps(program, inputs, parameters)
    count, batch = len(request.wrt), inputs[0].shape[:-1]
    mixed = "hessian" in request.want
    curved = mixed or "laplacian" in request.want or "hessian_diagonal" in request.want
    pairs = count * count if mixed else count if curved else 0

    def pair(u: Tensor, v: Tensor) -> Tensor:
        return (u[:, None] * v).flatten(0, 1) if mixed else u[:pairs] * v[:pairs]

    widths = [x.shape[-1] for x in inputs]
    seeds = _basis(request.wrt, sum(widths), inputs[0]).split(widths, -1)
    firsts: list[Tensor] = []
    seconds: list[Tensor] = []
    for step, value in zip(program, values, strict=True):
        if isinstance(step, (Input, Parameter)):
            first = value.new_zeros(count, *value.shape)
            second = value.new_zeros(pairs, *value.shape)
            if isinstance(step, Input):
                first = first + seeds[step.index].reshape(count, *[1] * len(batch), step.width)
        elif isinstance(step, Linear):
            first = functional.linear(firsts[step.source], parameters[step.weight])
            second = functional.linear(seconds[step.source], parameters[step.weight])
        elif isinstance(step, Activation):
            slope, curvature = _slope_and_curvature(step, values[step.source], value)
            u = firsts[step.source]
            first, second = slope * u, slope * seconds[step.source] + curvature * pair(u, u)
        elif isinstance(step, Add):
            first = firsts[step.left] + firsts[step.right]
            second = seconds[step.left] + seconds[step.right]
        elif isinstance(step, Columns):
            first, second = _pick_columns(step.picks, firsts), _pick_columns(step.picks, seconds)
        else:
            left, right = values[step.left], values[step.right]
            u, v = firsts[step.left], firsts[step.right]
            first = u * right + v * left
            second = seconds[step.left] * right + seconds[step.right] * left
            second = second + pair(u, v) + pair(v, u)
        firsts.append(first)
        seconds.append(second)
    return values[-1], firsts[-1], seconds[-1]


def differentiate(
    program: Program, request: Request, inputs: Sequence[Tensor], parameters: Sequence[Tensor]
) -> list[Tensor]:
    """One contiguous result for each name in `request.want`."""
    value, first, second = _jets(program, request, inputs, parameters)
    outputs, count = request.outputs, len(request.wrt)
    jacobian = _choose(first, outputs).movedim(0, -1)
    hessian = diagonal = _choose(second, outputs).movedim(0, -1)
    if "hessian" in request.want:
        hessian = hessian.unflatten(-1, (count, count))
        diagonal = hessian.diagonal(0, -2, -1)
    results = {
        "value": lambda: _choose(value, outputs),
        "jacobian": lambda: jacobian,
        "divergence": lambda: jacobian.diagonal(0, -2, -1).sum(-1),
        "laplacian": lambda: diagonal.sum(-1),
        "hessian_diagonal": lambda: diagonal,
        "hessian": lambda: hessian,
    }
    return [results[name]().contiguous() for name in request.want]


def differentiate_parameters(
    program: Program,
    outputs: Sequence[int],
    inputs: Sequence[Tensor],
    parameters: Sequence[Tensor],
    chosen: Sequence[int],
) -> list[Tensor]:
    """Each sample's Jacobian in the chosen parameters, [*batch, out, *parameter.shape]."""
    values = run_steps(program, inputs, parameters)
    lead = (*inputs[0].shape[:-1], len(outputs))
    jacobians = {index: inputs[0].new_zeros((*lead, *parameters[index].shape)) for index in chosen}
    adjoints = {len(program) - 1: _basis(outputs, program[-1].width, inputs[0]).expand(*lead, -1)}

    def add(totals: dict[int, Tensor], key: int, part: Tensor) -> None:
        totals[key] = totals[key] + part if key in totals else part

    for position, step in reversed(list(enumerate(program))):
        if position not in adjoints:
            continue
        adjoint = adjoints.pop(position)
        if isinstance(step, Parameter) and step.index in jacobians:
            add(jacobians, step.index, adjoint)
        elif isinstance(step, Linear):
            if step.weight in jacobians:
                add(
                    jacobians,
                    step.weight,
                    adjoint[..., None] * values[step.source][..., None, None, :],
                )
            if step.bias in jacobians:
                add(jacobians, step.bias, adjoint)
            add(adjoints, step.source, adjoint @ parameters[step.weight])
        elif isinstance(step, Activation):
            slope, _ = _slope_and_curvature(step, values[step.source], values[position])
            add(adjoints, step.source, adjoint * slope[..., None, :])
        elif isinstance(step, (Add, Multiply)):
            for side, other in (step.left, step.right), (step.right, step.left):
                factor = values[other][..., None, :] if isinstance(step, Multiply) else 1
                add(adjoints, side, adjoint * factor)
        elif isinstance(step, Columns):
            runs = runs_of(step.picks)
            parts = adjoint.split([length for _, _, length in runs], -1)
            for (source, first, length), part in zip(runs, parts, strict=True):
                after = program[source].width - first - length
                add(adjoints, source, functional.pad(part, (first, after)))
    return [jacobians[index].contiguous() for index in chosen]


def pull_back(
    compute: Callable[[list[Tensor]], Sequence[Tensor]],
    tensors: Sequence[Tensor],
    gradients: Sequence[Tensor],
    chosen: Sequence[int],
) -> Sequence[Tensor]:
    """The gradients of the chosen tensors, given those of compute(tensors). Differentiable."""

    def forward(*varied: Tensor) -> list[Tensor]:
        merged = list(tensors)
        for index, tensor in zip(chosen, varied, strict=True):
            merged[index] = tensor
        return list(compute(merged))

    varied = [tensors[index] for index in chosen]
    if torch._C._are_functorch_transforms_active():
        with torch._C._DisableAutocast():
            parts: Sequence[Tensor] = torch.func.vjp(forward, *varied)[1](list(gradients))
        return parts
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableAutocast():
        # Views make these partial derivatives, even where one tensor was computed from another.
        varied = [t.view_as(t) if t.requires_grad else t.clone().requires_grad_() for t in varied]
        pairs = zip(forward(*varied), gradients, strict=True)
        live = [(result, gradient) for result, gradient in pairs if result.requires_grad]
        if not live:
            return [torch.zeros_like(tensor) for tensor in varied]
        results, seeds = zip(*live, strict=True)
        return torch.autograd.grad(
            results, varied, seeds, create_graph=differentiable, materialize_grads=True
        )
