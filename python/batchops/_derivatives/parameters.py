"""Each sample's Jacobian with respect to a model's parameters."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import jacrev, vjp, vmap

from batchops._derivatives.fused import prepare
from batchops._derivatives.general import Method, differentiable, join_outputs
from batchops._derivatives.mlp import MLP
from batchops._derivatives.program import Request
from batchops._derivatives.reading import Fused, Reading
from batchops._derivatives.repairs import saveable
from batchops._derivatives.substitution import Substituted, is_computed_from


def own_parameters(model: Any) -> dict[str, Tensor] | None:
    """The parameters of a module, an MLP or a method of either."""
    owner = getattr(model, "__self__", model)
    return dict(owner.named_parameters()) if isinstance(owner, (nn.Module, MLP)) else None


def find_parameters(model: Any, reading: Reading) -> dict[str, Tensor]:
    """For a plain callable these are its module's, prefixed by variable if it uses several."""
    named = own_parameters(model)
    if named is None:
        modules = reading.reach.outermost_modules().items()
        owners = {name: module for name, module in modules if list(module.parameters())}
        named = {
            name: parameter
            for prefix, module in owners.items()
            for name, parameter in module.named_parameters(prefix if len(owners) > 1 else "")
        }
    if not named:
        raise TypeError("model has no parameters; pass an nn.Module or an MLP, or call one in it")
    return named


def fuse_parameters(reading: Reading, chosen: Sequence[Tensor]) -> Fused | None:
    """A plan whose tensors are the chosen parameters followed by the reading's own."""
    if reading.traced is None:
        return None
    program, trace, replay = reading.traced.program, reading.traced.trace, reading.traced.replay
    count, contexts, operands = len(chosen), len(trace.contexts), reading.traced.operands()
    ids = {id(parameter) for parameter in chosen}
    if any(is_computed_from(trace.tape.tensors[n], ids) for n in replay.sources):
        return None
    numbers = [trace.tape.number(tensor) for tensor in chosen]
    varies = [bool({*numbers} & {*trace.tape.replay([n]).sources}) for n in replay.wanted]
    if any(varies[:contexts]):
        return None
    needed = varies[contexts:]
    wanted = [number for number, varied in zip(replay.wanted, varies, strict=True) if varied]
    prepared = prepare(program, Request((), (), tuple(range(program[-1].width))))
    direct = set(wanted).issubset(numbers)

    if wanted == numbers and all(varies) and not reading.autocast:  # the usual case, made quick
        every = list(range(count))
        return lambda inputs, tensors: prepared.chosen_jacobians(inputs, tensors[:count], every)

    def jacobians(inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        parameters, sources = tensors[:count], tensors[count:]
        leading = (*inputs[0].shape[:-1], program[-1].width)
        found = prepared.parameter_jacobian(*operands(inputs, sources), needed)
        parts = [part for part in found if part is not None]
        if direct or 0 in leading:
            known = dict(zip(wanted, parts, strict=True))
            return [
                known[number] if number in known else parameter.new_zeros(leading + parameter.shape)
                for number, parameter in zip(numbers, parameters, strict=True)
            ]

        def derive(*varied: Tensor) -> list[Tensor]:
            new = dict(zip(numbers, varied, strict=True))
            values = replay(
                [new.get(n, saveable(old)) for n, old in zip(replay.sources, sources, strict=True)]
            )
            return [value for value, used in zip(values, varies, strict=True) if used]

        tracked = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(tracked):
            rows = vmap(vjp(derive, *map(saveable, parameters))[1])(
                [p.flatten(0, len(leading) - 1) for p in parts]
            )
        return [row.unflatten(0, leading).contiguous() for row in rows]

    return reading.shield(jacobians)


def _by_sample(
    call: Substituted, inputs: Sequence[Tensor], chosen: Sequence[Tensor]
) -> tuple[list[Tensor], Tensor]:
    """The Jacobians and the values, from the model run on batches of one."""
    batch = inputs[0].shape[:-1]
    one = torch.Size([1] * len(batch))

    def value(parameters: list[Tensor], sample: list[Tensor]) -> tuple[Tensor, Tensor]:
        y = join_outputs(call([x.reshape(*one, -1).clone() for x in sample], parameters), one)
        return y.flatten(), y.flatten()

    rows = [x.reshape(math.prod(batch), x.shape[-1]) for x in inputs]
    found, y = vmap(jacrev(value, has_aux=True), in_dims=(None, 0))(list(chosen), rows)
    return [part.reshape(batch + part.shape[1:]) for part in found], y.reshape(*batch, -1)


def _by_entry(
    call: Substituted, inputs: Sequence[Tensor], chosen: Sequence[Tensor]
) -> list[Tensor]:
    """One backward pass over the whole batch for each entry of the output."""
    tracked = torch.is_grad_enabled()
    with differentiable():
        offsets = [torch.zeros_like(parameter, requires_grad=True) for parameter in chosen]
        moved = [parameter + offset for parameter, offset in zip(chosen, offsets, strict=True)]
        y = join_outputs(call([x.clone() for x in inputs], moved), inputs[0].shape[:-1])
        # A use that no substitution reached, such as a stored view, still leads to the parameter.
        sources = [p if p.requires_grad else o for p, o in zip(chosen, offsets, strict=True)]
        if y.numel() == 0 or not y.requires_grad:
            return [parameter.new_zeros(y.shape + parameter.shape) for parameter in chosen]
        rows = [
            torch.autograd.grad(
                entry, sources, retain_graph=True, create_graph=tracked, materialize_grads=True
            )
            for entry in y.flatten()
        ]
    return [torch.stack(column).unflatten(0, y.shape) for column in zip(*rows, strict=True)]


def general_parameter_jacobians(
    call: Substituted,
    inputs: Sequence[Tensor],
    chosen: Sequence[Tensor],
    method: Method,
    verify: bool = True,
) -> list[Tensor]:
    """`verify` checks that the model treats a batch of one as it does the whole batch."""

    def run(inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        with method.context():
            return call(inputs, tensors)

    tracked = torch.is_grad_enabled()
    with torch.inference_mode(False):
        inputs, chosen = list(map(saveable, inputs)), list(map(saveable, chosen))
    if method.transforms and inputs[0].numel():
        with (
            contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError),
            torch.inference_mode(False),
            torch.set_grad_enabled(tracked),
        ):
            found, y = _by_sample(run, inputs, chosen)
            if not verify:
                return found
            with torch.no_grad():
                whole = join_outputs(run([x.clone() for x in inputs], chosen), y.shape[:-1])
                rounding = torch.finfo(y.dtype).eps ** 0.75 * whole.abs().nan_to_num(0, 0).max()
                differs = ((y - whole).abs() > rounding).any() | (y.shape != whole.shape)
            if not torch.func.debug_unwrap(differs).any():
                return found
    return _by_entry(run, inputs, chosen)
