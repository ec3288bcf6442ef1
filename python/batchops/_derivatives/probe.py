"""Runs a model on real tensors, to refuse it if it mixes samples or is random."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from batchops._derivatives.effects import DrawsRandomNumbers, Effects, locate, name_of
from batchops._derivatives.exact import EXACT
from batchops._derivatives.general import Method, TensorMap, differentiable, on_columns, pullback
from batchops._derivatives.mixing import (
    Result,
    comes_from,
    differ,
    first_mixer,
    gradients_mix,
    gradients_tell,
    values_mix,
)
from batchops._derivatives.nested import collect
from batchops._derivatives.once import find_opaque_backward
from batchops._derivatives.reach import Reach
from batchops._derivatives.repairs import Repairs

_NEEDS = "per-sample derivatives need a model that treats each sample alone and is not random"
_EXPORTS_VALUES = ("tolist", "numpy", "array", "data_ptr", "dlpack")


@dataclass
class Probed:
    width: int  # of the output
    method: Method
    unguarded: str | None  # what could make it mix samples on another call


class _Watcher(Repairs):
    """One run of a model, and what was seen in it."""

    input: Tensor

    def __init__(self, reach: Reach, batch: torch.Size, keep_results: bool = False) -> None:
        super().__init__()
        self.reach = reach
        self.batch = batch
        self.reduction: str | None = None  # the last op that reduced tracked values over the batch
        self.statistic: str | None = None  # the same for any values
        self.effects = Effects()
        self.ops_seen = 0  # any others were called from native code, such as TorchScript
        self.refusal: str | None = None
        self.stops_gradients = self.exports_values = self.inexact = self.stores = False
        self.loses_track: str | None = None  # the first op whose result has no gradient
        self.keep_results = keep_results
        self.results: list[Result] = []
        self._replaced: list[tuple[Tensor, Tensor]] = []

    @property
    def reads_values(self) -> bool:
        return self.exports_values or self.effects.reads_values

    def _refuse(self, func: Any, why: str) -> ValueError:
        self.refusal = f"model: {locate(func, self.reach.modules)} {why}; {_NEEDS}"
        return ValueError(self.refusal)

    def _reduces_batch(self, x: Tensor, y: Tensor, dim: object) -> bool:
        rank = len(self.batch)
        if math.prod(self.batch) < 2 or x.shape[:rank] != self.batch or y.numel() >= x.numel():
            return False
        return y.shape[:rank] != self.batch or (type(dim) is int and dim == 0)

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        arguments = collect((args, kwargs))
        dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        for y in collect(result):
            if not y.requires_grad and any(x.requires_grad for x in arguments):
                self.loses_track = self.loses_track or locate(func, self.reach.modules)
            reduces = any(self._reduces_batch(x, y, dim) for x in arguments)
            if reduces:
                self.statistic = locate(func, self.reach.modules)
                # A clamp or a ReLU after such an op can hide its mixing, for some values only.
                self.reduction = self.statistic if y.requires_grad else self.reduction
            if self.keep_results and y.requires_grad:
                self.results.append(Result(y, locate(func, self.reach.modules), reduces))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if func is functional.batch_norm and kwargs["training"]:
            raise self._refuse(func, "uses the statistics of the batch (call model.eval())")
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self._replaced.append((args[0], args[0].data))
        self.stops_gradients |= not torch.is_grad_enabled() or name in ("grad", "backward")
        self.inexact |= func in EXACT
        self.exports_values |= name in _EXPORTS_VALUES
        before = self.effects.count
        try:
            result = self.call(func, args, kwargs)
        except DrawsRandomNumbers:
            advice = " (call model.eval())" if "dropout" in name else ""
            raise self._refuse(func, f"draws random numbers{advice}") from None
        self.ops_seen += self.effects.count - before
        self._note(func, args, kwargs, result)
        return result

    @contextlib.contextmanager
    def watch(self, function: TensorMap) -> Iterator[TensorMap]:
        """Gives `function` under watch, and afterwards puts the model back as it was."""

        def watched(x: Tensor) -> Tensor:
            self.input = x
            with self.effects, self:
                return function(x)

        try:
            yield watched
        except DrawsRandomNumbers:
            raise ValueError(f"model: it draws random numbers; {_NEEDS}") from None
        finally:
            self.effects.undo()
            for tensor, data in reversed(self._replaced):
                tensor.data = data
            drawn, changed = self.reach.snapshot.rewind_generators(), self.reach.restore()
        if self.refusal:
            raise ValueError(self.refusal)
        if drawn:
            source = type(drawn[0]).__module__.partition(".")[0]
            raise ValueError(f"model: it draws random numbers from {source}; {_NEEDS}")
        self.stores = bool(changed or self.effects.overwritten or self._replaced)

    def require_path(self, y: Tensor) -> None:
        """A model that is constant has zero derivatives, but one that hides its inputs has not."""
        hides = self.detaches or self.stops_gradients or self.reads_values
        transformed = torch._C._are_functorch_transforms_active()
        if hides and not transformed and not comes_from(y, self.input):
            raise ValueError(
                "model: autograd finds no path from its inputs to its output; does it pass them"
                " through detach, no_grad or NumPy?"
            )

    def method(self, opaque: str | None) -> Method:
        # torch.func would leave its wrappers in whatever the model stores. It rejects most custom
        # autograd.Functions and checkpoints, and gives zeros for TorchScript's second derivatives.
        reach, compiled = self.reach, self.reach.holds_compiled_code
        native = self.ops_seen < self.effects.count or "torch.utils.checkpoint" in reach.libraries
        plain = self.stores or reach.recomputed or native or self.stops_gradients or compiled
        return Method(not plain, self.inexact, self.mended, compiled, opaque)


def _evaluate(function: TensorMap, x: Tensor, reach: Reach) -> Tensor:
    with _Watcher(reach, x.shape[:-1]).watch(function) as watched:
        return pullback(watched, x)[0]


def _name_mixer(function: TensorMap, x: Tensor, reach: Reach) -> str:
    if torch._C._are_functorch_transforms_active():
        return "it"
    watcher, x = _Watcher(reach, x.shape[:-1], keep_results=True), x.detach().requires_grad_()
    with watcher.watch(function) as watched:
        watched(x)
        return first_mixer(watcher.results, x)


def require_repeatable(model: Callable[..., Any], inputs: Sequence[Tensor], reach: Reach) -> None:
    """Refuses a model that draws from a generator of its own making, which nothing can watch."""
    with differentiable():
        function, x = on_columns(model, inputs)
        if differ(_evaluate(function, x, reach), _evaluate(function, x, reach)):
            raise ValueError(f"model: it draws random numbers from a new generator; {_NEEDS}")


def probe_model(model: Callable[..., Any], inputs: Sequence[Tensor], reach: Reach) -> Probed:
    """Leaves the model as it was. Raises ValueError for one that has no per-sample derivatives."""
    # Anomaly detection would take the NaN that is sent back for a fault.
    watching = torch.is_anomaly_enabled()
    quiet = torch.autograd.set_detect_anomaly(False) if watching else contextlib.nullcontext()
    with differentiable(), quiet:
        function, x = on_columns(model, inputs)
        watcher = _Watcher(reach, x.shape[:-1])
        with watcher.watch(function) as watched:
            y, pull = pullback(watched, x, probing=True)
            watcher.require_path(y)
            mixes, blind = gradients_mix(y, pull), not gradients_tell(y, pull)
            opaque = find_opaque_backward(y, watcher.input) if watcher.stops_gradients else None
        mixer = _name_mixer(function, x, reach) if mixes else None
        # A model that reads values may branch on the whole batch, and each branch is per-sample.
        if not mixer and watcher.loses_track and not watcher.reads_values:  # noqa: SIM102
            if values_mix(lambda changed: _evaluate(function, changed, reach), x, y):
                mixer = watcher.statistic or watcher.loses_track
    if mixer:
        raise ValueError(f"model: {mixer} mixes the samples of the batch; {_NEEDS}")
    reads = "the values in a tensor" if watcher.reads_values or blind else None
    return Probed(y.shape[-1], watcher.method(opaque), reads or watcher.reduction)
