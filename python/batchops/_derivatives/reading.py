"""Reads a model for one call: a layer program or the reason for having none, and the guards."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from batchops._C import GuardedCache, Op
from batchops._derivatives.arguments import check_call
from batchops._derivatives.effects import is_plain
from batchops._derivatives.fused import prepare
from batchops._derivatives.general import MODEL_LOCK, Method, uncompiled
from batchops._derivatives.guards import GuardWriter
from batchops._derivatives.ops import has_kernels
from batchops._derivatives.probe import probe_model, require_repeatable
from batchops._derivatives.program import Linear, Request
from batchops._derivatives.reach import Reach
from batchops._derivatives.symbols import Trace, Unfusable
from batchops._derivatives.trace import Traced, trace_model

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

# Takes the inputs and the tensors that the guards fetched.
Fused = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def _outside_checkpoint() -> contextlib.AbstractContextManager[object]:
    """A checkpoint counts the tensors saved, and its second run will not read the model again."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


class Reading:
    """Has `traced` if the model is fused, and otherwise a `reason` and a `method`.

    The guards' arguments are the model, the tuple of inputs, and then the options.
    """

    traced: Traced | None = None
    method = Method()
    width: int  # of the output
    reason: str | None = None

    def __init__(
        self, model: Callable[..., Any], inputs: tuple[Tensor, ...], *options: Any
    ) -> None:
        check_call(model, inputs)
        self._arguments = (model, inputs, *options)
        self._writer = GuardWriter(len(self._arguments))
        self._device_type = inputs[0].device.type if has_kernels(inputs[0]) else "cpu"
        self.autocast = torch.is_autocast_enabled(self._device_type)
        self.tensors: list[Tensor] = []  # the model's own, that the replay starts from
        for slot, option in enumerate(options, 2):
            self._guard_option(option, slot)
        batch_slots = self._guard_inputs(inputs)
        with MODEL_LOCK:
            self.reach = Reach(self._writer, model, 0)
            self.unguarded = self.reach.unguarded
            self._require_initialised()
            with uncompiled(self.reach.holds_compiled_code), _outside_checkpoint():
                if self.reach.vocabulary.makes_generators:
                    require_repeatable(model, inputs, self.reach)
                try:
                    self.traced = self._trace(model, inputs)
                except Unfusable as error:
                    self.reason = str(error)
                if self.traced is None:
                    self._probe(model, inputs)
        if self.traced is None or self.traced.trace.depends_on_batch:
            for slot, size in zip(batch_slots, inputs[0].shape, strict=False):
                self._writer.test(Op.EQUALS, slot, size)

    def fuse(self, request: Request, direct: bool = True) -> tuple[Fused, list[Tensor]]:
        """The function that answers a request, and the tensors to give it now.

        Those are `self.tensors`, unless `direct` lets them be put in the program's order.
        """
        traced = self.traced
        assert traced is not None
        prepared = prepare(traced.program, request)
        if direct and not (traced.replay.calls or traced.trace.contexts or self.autocast):
            return prepared, traced.replay(self.tensors)
        operands = traced.operands()
        plan = self.shield(lambda inputs, tensors: prepared(*operands(inputs, tensors)))
        return plan, self.tensors

    def shield(self, plan: Fused) -> Fused:
        """Keeps autocast away from a fused plan, which runs in float32 under it."""
        device_type = self._device_type

        def shielded(inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            with torch.autocast(device_type, enabled=False):
                return plan(inputs, tensors)

        return shielded if self.autocast else plan

    def remember(self, cache: GuardedCache, plan: object, fetched: Sequence[Tensor]) -> None:
        """Lets later calls find `plan`, with the tensors that are then in the place of these."""
        if self.unguarded is None:
            guards = self._writer.finish([self.reach.tensors[id(t)][1] for t in fetched])
            if guards.hold(*self._arguments):
                cache.add(guards, plan)

    def _guard_option(self, option: Any, slot: int) -> None:
        writer = self._writer
        if isinstance(option, (list, tuple)):
            for element, at in zip(option, writer.elements(slot, len(option)), strict=True):
                self._guard_option(element, at)
        elif isinstance(option, Sequence) and not isinstance(option, (str, range)):
            self._guard_option(tuple(option), writer.load(Op.APPLY, slot, tuple))
        elif hasattr(option, "tolist"):
            listed = writer.load(Op.APPLY, slot, type(option).tolist)
            self._guard_option(option.tolist(), listed)
        else:
            writer.test(Op.EQUALS, slot, option)

    def _guard_inputs(self, inputs: tuple[Tensor, ...]) -> range:
        """Guards all but the batch shape, whose slots it returns."""
        writer, shapes = self._writer, []
        for x, slot in zip(inputs, writer.elements(1, len(inputs)), strict=True):
            writer.test_type(slot, x)
            writer.test_tensor(slot, x, ("dtype", "is_cpu" if x.is_cpu else "device"))
            shapes.append(writer.elements(writer.load(Op.ATTRIBUTE, slot, "shape"), x.ndim))
            writer.test(Op.EQUALS, shapes[-1][-1], x.shape[-1])
        for shape in shapes[1:]:
            for size, first in zip(shape[:-1], shapes[0], strict=False):
                writer.test(Op.SAME, size, first)
        autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled  # the quicker to ask
        if autocast():
            autocast = functools.partial(torch.is_autocast_enabled, self._device_type)
        writer.test(Op.IS, writer.load(Op.CALL, 0, autocast), autocast())
        return shapes[0][:-1]

    def _require_initialised(self) -> None:
        if any(nn.parameter.is_lazy(tensor) for tensor, _ in self.reach.tensors.values()):
            raise ValueError("model has lazy layers with no weights yet; call it once first")

    def _trace(self, model: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Traced:
        dtypes = {x.dtype for x in inputs}
        if self.autocast:
            dtypes = {torch.promote_types(dtype, torch.float32) for dtype in dtypes}
        if not has_kernels(inputs[0]):
            raise Unfusable(f"there are no kernels for inputs on {inputs[0].device}")
        if len(dtypes) > 1 or not dtypes.issubset(_DTYPES):
            raise Unfusable(f"the inputs are {' and '.join(sorted(map(str, dtypes)))}")
        if not all(map(is_plain, inputs)):
            raise Unfusable("an input is a subclass of Tensor")
        if self.reach.hook:
            raise Unfusable(self.reach.hook)
        traced = trace_model(model, self.reach, Trace(inputs, dtypes.pop(), self.autocast))
        self._guard_tensors(traced)
        self.width = traced.program[-1].width
        return traced

    def _guard_tensors(self, traced: Traced) -> None:
        trace, writer, known = traced.trace, self._writer, self.reach.tensors
        tape, replay = trace.tape, traced.replay
        self.unguarded = self.unguarded or trace.unguarded

        def sources(tensors: Sequence[Tensor]) -> list[Tensor]:
            numbers = tape.replay([tape.number(tensor) for tensor in tensors]).sources
            return [tape.tensors[number] for number in numbers]

        self.tensors = [tape.tensors[number] for number in replay.sources]
        # The op itself rejects a direct parameter whose dtype, device or bias shape has changed.
        parameters = replay.wanted[len(trace.contexts) :]
        weights = {parameters[s.weight] for s in traced.program if isinstance(s, Linear)}
        derived = [tape.tensors[number] for call in replay.calls for number in call.results]
        described, indices = sources(trace.described + derived), sources(trace.indices)
        for tensor in self.tensors + described + indices:
            if id(tensor) not in known:
                self.unguarded = self.unguarded or "a tensor made outside torch's ops"
        if self.unguarded:
            return
        for tensor in described:
            writer.test_tensor(known[id(tensor)][1], tensor)
        for number in weights.intersection(replay.sources):
            tensor = tape.tensors[number]
            writer.test_tensor(known[id(tensor)][1], tensor, ["shape"])
        for tensor in indices:
            writer.test_contents(known[id(tensor)][1], tensor)
        if trace.described or derived or trace.indices:
            default = writer.load(Op.CALL, 0, torch.get_default_dtype)
            writer.test(Op.IS, default, torch.get_default_dtype())

    def _probe(self, model: Callable[..., Any], inputs: tuple[Tensor, ...]) -> None:
        try:
            probed = probe_model(model, inputs, self.reach)
        except RuntimeError as error:
            held = {
                (tensor.dtype, tensor.device)
                for tensor, _ in self.reach.tensors.values()
                if isinstance(tensor, nn.Parameter)
            }
            for index, x in enumerate(inputs):
                if len(held) == 1 and (x.dtype, x.device) not in held:
                    raise TypeError(
                        f"inputs[{index}] is {x.dtype} on {x.device}, but the model's parameters"
                        " are {} on {}".format(*held.pop())
                    ) from error
            raise
        self.width, self.method = probed.width, probed.method
        self.unguarded = self.unguarded or probed.unguarded
        for tensor, slot in self.reach.tensors.values():
            self._writer.test_tensor(slot, tensor)
            inference = self._writer.load(Op.APPLY, slot, Tensor.is_inference)
            self._writer.test(Op.IS, inference, tensor.is_inference())
