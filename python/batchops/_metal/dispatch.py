"""Puts each op on the MPS key, behind a trial of its kernels against the CPU.

An op whose kernels fail the trial runs on the CPU instead, with the same result.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from batchops._metal.launch import launch
from batchops._metal.trials import TRIALS
from batchops._native import ops

Native = Callable[..., Any]  # the op library's own kernel, which serves every device

_passed: dict[str, bool] = {}


def register_ops(library: torch.library.Library, dispatch_key: str) -> None:
    library.impl("_launch", launch, dispatch_key)
    for name in TRIALS:
        kernel = torch.library.get_kernel(getattr(ops, name).default, dispatch_key)
        library.impl(name, functools.partial(_run, name, kernel), dispatch_key, with_keyset=True)


def _run(name: str, kernel: Any, keys: Any, *arguments: Any) -> Any:
    native = functools.partial(kernel.call_boxed, keys)
    devices = {tensor.device for tensor in _tensors(arguments)}
    if len(devices) > 1:
        return native(*arguments)  # which names the tensor that is elsewhere
    (device,) = devices
    if name not in _passed:
        failure = _find_failure(name, native, device)
        _passed[name] = not failure
        if failure:
            warnings.warn(f"batchops will run {name} on the CPU: {failure}", stacklevel=1)
    return native(*arguments) if _passed[name] else _run_through_cpu(native, arguments, device)


def _find_failure(name: str, native: Native, device: torch.device) -> str | None:
    for arguments in TRIALS[name]():
        copies = _Copies(arguments, device)
        try:
            got = _tensors([native(*copies.arguments), copies.arguments])
        except RuntimeError as error:
            return str(error)
        expected = _tensors([run_on_cpu(native, arguments), arguments])
        if not all(_agree(a.cpu(), b) for a, b in zip(got, expected, strict=True)):
            return "its Metal kernel disagreed with the CPU on a small input"
    return None


def _agree(got: Tensor, expected: Tensor) -> bool:
    if not got.is_floating_point():
        return torch.equal(got, expected)
    tolerance = max(1e-4, 4 * torch.finfo(got.dtype).eps)
    return torch.allclose(got, expected, tolerance, tolerance * expected.abs().max().item())


def run_on_cpu(native: Native, arguments: Sequence[Any]) -> Any:
    """The emulator, whose GPU tensors are CPU tensors, replaces this to tell the two apart."""
    return native(*arguments)


def _run_through_cpu(native: Native, arguments: Sequence[Any], device: torch.device) -> Any:
    copies = _Copies(arguments, torch.device("cpu"))
    result = run_on_cpu(native, copies.arguments)
    copies.write_back()
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), result)


class _Copies:
    """Arguments on another device, sharing memory with each other as the originals do."""

    def __init__(self, arguments: Sequence[Any], device: torch.device) -> None:
        self._device = device
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._pairs: list[tuple[Tensor, Tensor]] = []
        with torch.inference_mode(False):  # for the version counters
            self.arguments = tree_map_only(Tensor, self._copy, arguments)
        self._versions = [copy._version for _, copy in self._pairs]

    def _copy(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._storages:
            moved = _as_bytes(storage).to(self._device, copy=True)
            self._storages[storage.data_ptr()] = moved.untyped_storage()
        copy = torch.empty(0, dtype=tensor.dtype, device=self._device)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._pairs.append((tensor, copy.set_(self._storages[storage.data_ptr()], *layout)))
        return copy

    def write_back(self) -> None:
        for (tensor, copy), version in zip(self._pairs, self._versions, strict=True):
            if copy._version != version:
                torch.autograd.graph.increment_version(tensor)
                _as_bytes(tensor.untyped_storage()).copy_(_as_bytes(copy.untyped_storage()))


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
