"""Runs a model once on real tensors, to refuse it if it mixes samples or is random."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from batchops._derivatives.effects import DrawsRandomNumbers, Effects, locate, name_of
from batchops._derivatives.exact import EXACT
from batchops._derivatives.general import Method, differentiable, on_columns, pullback
from batchops._derivatives.reach import Reach
from batchops._derivatives.tape import collect

_NEEDS = "per-sample derivatives need a model that treats each sample alone and is not random"
_EXPORTS_VALUES = ("tolist", "numpy", "array", "data_ptr", "dlpack")
_TRACKS = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


@dataclass
class Probed:
    width: int  # of the output
    method: Method
    unguarded: str | None  # what could make it mix samples on another call


class _Watcher(TorchFunctionMode):
    def __init__(self, reach: Reach, batch: torch.Size, keep_results: bool = False) -> None:
        super().__init__()
        self.reach = reach
        self.batch = batch
        self.reduction: str | None = None
        self.detaches = False
        self.effects = Effects()
        self.ops_seen = 0  # any others were called from native code, such as TorchScript
        self.refusal: str | None = None
        self.stops_gradients = self.reads_values = self.inexact = False
        self.keep_results = keep_results
        self.results: list[tuple[str, Tensor]] = []
        self.replaced: list[tuple[Tensor, Tensor]] = []

    def _refuse(self, func: Any, why: str) -> ValueError:
        self.refusal = f"model: {locate(func, self.reach.modules)} {why}"
        return ValueError(self.refusal)

    def _reduces_batch(self, args: Any, result: Any) -> bool:
        """A clamp or a ReLU after such an op can hide its mixing, for some values only."""
        rank = len(self.batch)
        return math.prod(self.batch) > 1 and any(
            x.shape[:rank] == self.batch != y.shape[:rank] and y.numel() < x.numel()
            for y in collect(result)
            if y.requires_grad
            for x in collect(args)
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if func is functional.batch_norm and kwargs["training"]:
            raise self._refuse(
                func, f"uses the statistics of the batch (call model.eval()); {_NEEDS}"
            )
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self.replaced.append((args[0], args[0].data))
        if self.detaches and func in _TRACKS and not args[0].requires_grad:
            raise self._refuse(func, "follows detach, which hides the inputs' effect (remove both)")
        self.detaches |= name == "detach" and args[0].requires_grad
        self.stops_gradients |= not torch.is_grad_enabled() or name in ("grad", "backward")
        self.inexact |= func in EXACT
        self.reads_values |= name in _EXPORTS_VALUES
        before = self.effects.count
        try:
            result = EXACT.get(func, func)(*args, **kwargs)
        except DrawsRandomNumbers:
            advice = " (call model.eval())" if "dropout" in name else ""
            raise self._refuse(func, f"draws random numbers{advice}; {_NEEDS}") from None
        self.ops_seen += self.effects.count - before
        if self._reduces_batch(args, result):
            self.reduction = locate(func, self.reach.modules)
        if self.keep_results:
            where = locate(func, self.reach.modules)
            self.results += [(where, tensor) for tensor in collect(result) if tensor.requires_grad]
        return result


def _halves(batch: Sequence[int], device: torch.device) -> Iterator[Tensor]:
    """An irregular half of the samples, then the other half."""
    scrambled = np.arange(1, math.prod(batch) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    chosen = (scrambled ^ (scrambled >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9) < 1 << 63
    chosen[0], chosen[1], chosen[-1] = True, False, False
    half = torch.tensor(chosen, device=device).reshape(*batch, 1)
    yield half
    yield ~half


def _any(mask: Tensor) -> bool:
    return not mask.is_meta and bool(torch.func.debug_unwrap(mask).any())


def _mixes(y: Tensor, pull: Callable[[Tensor], Tensor]) -> bool:
    zeros = torch.zeros_like(y)
    usable = ~pull(zeros).isnan()
    # NaN is sent back instead of a number because it also passes through weights that are zero now.
    return math.prod(y.shape[:-1]) > 1 and any(
        _any(pull(zeros.masked_fill(half, math.nan)).isnan() & ~half & usable)
        for half in _halves(y.shape[:-1], y.device)
    )


def _first_mixer(results: Sequence[tuple[str, Tensor]], x: Tensor) -> str:
    """The first op with an entry that depends on several samples."""
    for where, result in results:
        if result.is_floating_point() and result.numel():
            seed = torch.zeros_like(result, memory_format=torch.contiguous_format)
            seed.view(-1)[-1] = math.nan
            (reached,) = torch.autograd.grad(result, x, seed, retain_graph=True, allow_unused=True)
            if reached is not None and reached.isnan().any(-1).sum() > 1:
                return where
    return "an op that moves data along the batch"


def _run(
    function: Callable[[Tensor], Tensor], x: Tensor, reach: Reach, watcher: _Watcher
) -> tuple[Probed, bool]:
    effects = watcher.effects

    def watched(columns: Tensor) -> Tensor:
        with effects, watcher:
            return function(columns)

    try:
        y, pull = pullback(watched, x, probing=True)
        mixes = _mixes(y, pull)
    except DrawsRandomNumbers:
        raise ValueError(f"model: it draws random numbers; {_NEEDS}") from None
    finally:
        effects.undo()
        for tensor, data in reversed(watcher.replaced):
            tensor.data = data
        drawn, changed = reach.snapshot.rewind_generators(), reach.restore()
    if watcher.refusal:
        raise ValueError(watcher.refusal)
    if drawn:
        source = type(drawn[0]).__module__.partition(".")[0]
        raise ValueError(f"model: it draws random numbers from {source}; {_NEEDS}")
    # torch.func would leave its wrappers in whatever the model stores. It rejects most custom
    # autograd.Functions and checkpoints, and gives zeros for TorchScript's second derivatives.
    stores = changed or reach.recomputed or effects.overwritten or watcher.replaced
    native = watcher.ops_seen < effects.count or "torch.utils.checkpoint" in reach.libraries
    transforms = not (stores or native or watcher.stops_gradients or reach.holds_compiled_code)
    method = Method(transforms, watcher.inexact, reach.holds_compiled_code)
    reads = "the values in a tensor" if effects.reads_values or watcher.reads_values else None
    return Probed(y.shape[-1], method, reads or watcher.reduction), mixes


def probe_model(model: Callable[..., Any], inputs: Sequence[Tensor], reach: Reach) -> Probed:
    """Leaves the model as it was. Raises ValueError for one that has no per-sample derivatives."""
    # Anomaly detection would take the NaN that is sent back for a fault.
    watching = torch.is_anomaly_enabled()
    quiet = torch.autograd.set_detect_anomaly(False) if watching else contextlib.nullcontext()
    with differentiable(), quiet:
        function, x = on_columns(model, inputs)
        probed, mixes = _run(function, x, reach, _Watcher(reach, x.shape[:-1]))
        if not mixes:
            return probed
        where = "it"
        if not torch._C._are_functorch_transforms_active():
            watcher, x = (
                _Watcher(reach, x.shape[:-1], keep_results=True),
                x.detach().requires_grad_(),
            )
            _run(function, x, reach, watcher)
            where = _first_mixer(watcher.results, x)
    raise ValueError(f"model: {where} mixes the samples of the batch; {_NEEDS}")
