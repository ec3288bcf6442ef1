"""Runs a model with other tensors in the place of its parameters."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from batchops._derivatives.nested import substitute
from batchops._derivatives.reach import Reach

# Takes the inputs, and a tensor for each of the chosen parameters.
Substituted = Callable[[Sequence[Tensor], Sequence[Tensor]], Any]


def is_computed_from(tensor: Tensor, ids: Collection[int]) -> bool:
    """As a stored `self.encoder.weight.T` is. Only autograd can follow it back to the weight."""
    seen, nodes = set(), [tensor.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        if id(getattr(node, "variable", None)) in ids:
            return True
        seen.add(node)
        nodes += [each for each, _ in node.next_functions]
    return False


class _Caller(nn.Module):
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)

    def forward(
        self, model: Callable[..., Any], inputs: Sequence[Tensor], mode: TorchFunctionMode
    ) -> Any:
        with mode:
            return model(*inputs)


class _ByIdentity(TorchFunctionMode):
    """Catches the uses that functional_call cannot, such as through a plain list or a closure."""

    def __init__(self, new: dict[int, Tensor], derived: set[int]) -> None:
        super().__init__()
        self.new, self.derived = new, derived

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = substitute((args, kwargs or {}), Tensor, self._replace)
        return func(*args, **kwargs)

    def _replace(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.derived and torch._C._are_functorch_transforms_active():
            raise RuntimeError("torch.func cannot follow a tensor computed before the call")
        return self.new.get(id(tensor), tensor)


def substitute_parameters(model: Any, reach: Reach, chosen: Sequence[Tensor]) -> Substituted:
    caller = _Caller(list(reach.outermost_modules().values()))
    names = {id(parameter): name for name, parameter in caller.named_parameters()}
    ids = {id(parameter) for parameter in chosen}
    derived = {key for key, (tensor, _) in reach.tensors.items() if is_computed_from(tensor, ids)}

    def call(inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        new = dict(zip(map(id, chosen), tensors, strict=True))
        registered = {names[key]: new[key] for key in new if key in names}
        try:
            return functional_call(caller, registered, (model, inputs, _ByIdentity(new, derived)))
        finally:
            reach.restore()  # or what it stores would hold torch.func's wrappers

    return call
