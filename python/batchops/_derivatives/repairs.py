"""Lets autograd follow a model that would hide part of its work, without changing its values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchops._derivatives.exact import ALWAYS_REPLACED, EXACT
from batchops._derivatives.nested import collect, substitute

_TRACKS = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_DETACHES = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_COPIES = (Tensor.clone, torch.clone, Tensor.contiguous, Tensor.to, Tensor.float, Tensor.double)


def saveable(tensor: Tensor) -> Tensor:
    """`tensor` in a form that autograd may save, even if it was made under inference_mode."""
    if not tensor.is_inference():
        return tensor
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        if tensor.requires_grad:
            return tensor + tensor.new_zeros(())  # a clone would not pass gradients on
        if tensor.layout != torch.strided:
            return tensor.clone()
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(tensor.untyped_storage(), *place)  # writes go through


class Repairs(TorchFunctionMode):
    """Uses the exact forms of ops, and mends the graph wherever it is cut by accident.

    Models that call autograd themselves cut it with `x.detach().requires_grad_()`, and by leaving
    out `create_graph`. Tensors made under inference_mode cannot enter it at all.
    """

    def __init__(self) -> None:
        super().__init__()
        self.mended = False
        # Both are by id, and hold the tensor too so that its id is not reused.
        self._attached: dict[int, tuple[Tensor, Tensor]] = {}  # what each was detached from
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def detaches(self) -> bool:
        return bool(self._attached)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins and tensor.is_inference():
            self._stand_ins[id(tensor)] = tensor, saveable(tensor)
        return self._stand_ins.get(id(tensor), (tensor, tensor))[1]

    def _reattach(self, tensor: Tensor, source: Tensor) -> Tensor:
        self.mended = True
        with torch.enable_grad():
            self._stand_ins[id(tensor)] = tensor, source.to(tensor, copy=True)
        return self._stand_in(tensor)

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        sets = getattr(func, "__name__", "") == "__set__"
        tensors = collect((args, kwargs))
        if not sets and any(self._stand_in(tensor) is not tensor for tensor in tensors):
            self.mended = True
            args, kwargs = substitute((args, kwargs), Tensor, self._stand_in)
        first = args[0] if args else None
        if func is torch.autograd.grad:
            self.mended = True
            kwargs = {**kwargs, "create_graph": True, "retain_graph": True}
        elif func in _TRACKS and id(first) in self._attached and all((*args[1:], *kwargs.values())):
            return self._reattach(*self._attached[id(first)])
        self.mended |= func in ALWAYS_REPLACED
        result = EXACT.get(func, func)(*args, **kwargs)
        if func in _COPIES and id(first) in self._attached:
            self._attached[id(result)] = result, self._attached[id(first)][1]
        elif isinstance(first, Tensor) and first.requires_grad:
            if func is torch.tensor and result.requires_grad:
                return self._reattach(result, first)
            if func in _DETACHES or func is torch.tensor:
                self._attached[id(result)] = result, first
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})
