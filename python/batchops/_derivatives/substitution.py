"""Runs a model with other tensors in the place of its parameters."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from batchops._derivatives.nested import substitute
from batchops._derivatives.reach import Reach

# Takes the inputs, and a tensor for each of the chosen parameters.
Substituted = Callable[[Sequence[Tensor], Sequence[Tensor]], Any]


def is_view_of(tensor: Tensor, ids: Collection[int]) -> bool:
    """As `self.decoder = self.encoder.weight.T` is, through which a gradient reaches the weight."""
    return id(tensor._base) in ids and tensor.grad_fn is not None


class _Caller(nn.Module):
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)

    def forward(
        self, model: Callable[..., Any], inputs: Sequence[Tensor], new: dict[int, Tensor]
    ) -> Any:
        with _ByIdentity(new):
            return model(*inputs)


class _ByIdentity(TorchFunctionMode):
    """Catches the uses that functional_call cannot, such as through a plain list or a closure."""

    def __init__(self, new: dict[int, Tensor]) -> None:
        super().__init__()
        self.new = new

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = substitute((args, kwargs or {}), Tensor, self._replace)
        return func(*args, **kwargs)

    def _replace(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self.new or tensor._base is None or not is_view_of(tensor, self.new):
            return self.new.get(id(tensor), tensor)
        base, new = tensor._base, self.new[id(tensor._base)]
        offset = new.storage_offset() + tensor.storage_offset() - base.storage_offset()
        return new.as_strided(tensor.shape, tensor.stride(), offset)


def substitute_parameters(model: Any, reach: Reach, chosen: Sequence[Tensor]) -> Substituted:
    caller = _Caller(list(reach.outermost_modules().values()))
    names = {id(parameter): name for name, parameter in caller.named_parameters()}

    def call(inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        new = dict(zip(map(id, chosen), tensors, strict=True))
        registered = {names[key]: new[key] for key in new if key in names}
        try:
            return functional_call(caller, registered, (model, inputs, new))
        finally:
            reach.restore()  # or what it stores would hold torch.func's wrappers

    return call
