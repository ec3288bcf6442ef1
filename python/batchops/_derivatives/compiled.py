"""The derivative functions under torch.compile.

Dynamo traces the model itself, so its own guards decide when to compile again. The nodes that it
recorded for the model are then read like any other model, on stand-in tensors, and the stubs that
stood for the results are pointed at one call of the plan. The model's own nodes are left dead.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._ops import HigherOrderOperator

from batchops._derivatives.arguments import check_call, make_request
from batchops._derivatives.general import (
    Method,
    differentiate_model,
    join_outputs,
    widen_under_autocast,
)
from batchops._derivatives.parameters import (
    fuse_parameters,
    general_parameter_jacobians,
    own_parameters,
)
from batchops._derivatives.program import Request
from batchops._derivatives.reading import Reading
from batchops._derivatives.substitution import is_computed_from

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZES = (*_SYMBOLIC, torch.Size)
with torch.inference_mode(False):
    _TRACKED = torch.zeros((), device="cpu", requires_grad=True)
Plan = Callable[[Sequence[Tensor], Sequence[Any]], Sequence[Tensor]]


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _passed_in(node: fx.Node) -> Any:
    """The real value of an input of the graph, or None for any other node."""
    return node.meta["grapharg"].example if "grapharg" in node.meta else None


def _stand_in(example: Any) -> Any:
    if isinstance(example, _SYMBOLIC):
        return example.node.hint
    if isinstance(example, (tuple, list)):
        return type(example)(map(_stand_in, example))
    if not isinstance(example, Tensor):
        return example
    fill = 0.5 if example.is_floating_point() else 0
    return torch.full(_stand_in(example.shape), fill, dtype=example.dtype, device=example.device)


def _guard_hooks(context: ComptimeContext) -> None:
    """Makes a new hook cause a new compilation; by default dynamo does not check for one."""
    guards = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.guards
    for guard in list(guards):
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


class _Recording:
    """The model's nodes as a function of the inputs and of `operands`, the other nodes it uses."""

    def __init__(self, context: ComptimeContext, chosen: list[fx.Node]) -> None:
        self.inputs = _nodes(context, "copies")
        output = context.get_local("output").as_proxy().node  # type: ignore[union-attr]
        nodes = list(context.graph().nodes)
        body = nodes[nodes.index(self.inputs[-1]) + 1 : nodes.index(output) + 1]
        body = [node for node in body if node.op not in ("placeholder", "get_attr")]
        for node in body[::-1]:
            if isinstance(_example(node), (*_SIZES, int)) and set(body).isdisjoint(node.users):
                body.remove(node)
        used = [source for node in body for source in node.all_input_nodes] + [output]
        inside = {*body, *self.inputs}
        self.operands = list(dict.fromkeys(chosen + [node for node in used if node not in inside]))
        if any(isinstance(node.target, HigherOrderOperator) for node in body):
            context.graph_break("dynamo's form of an autograd.Function is not twice differentiable")
        _guard_hooks(context)
        self.uses_sizes = any(isinstance(_example(node), _SIZES) for node in body + self.operands)

        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in self.inputs + self.operands}
        for node in body:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(copies[output])
        self.function = fx.GraphModule({}, graph, "CompiledModel").forward

        self.stand_ins = [_stand_in(_example(node)) for node in self.operands]
        samples = tuple(_stand_in(_example(node)) for node in self.inputs)
        self.reading = Reading(_bind(self.function, self.stand_ins), samples)

    def fused_sources(self) -> list[int] | None:
        """Where the reading's tensors are among the operands, if its program always holds."""
        traced, places = self.reading.traced, {id(t): at for at, t in enumerate(self.stand_ins)}
        if traced is None or self.uses_sizes or traced.trace.unguarded or traced.trace.indices:
            return None
        # Taking a symbolic size's value makes dynamo guard it.
        examples = [x for x in map(_example, self.inputs + self.operands) if isinstance(x, Tensor)]
        batch = {str(size) for size in examples[0].shape[:-1]}
        fixed = traced.trace.depends_on_batch and traced.replay.calls
        for example in examples:
            for dim, size in enumerate(example.shape, 1):
                if fixed or dim == example.ndim or str(size) not in batch:
                    int(size)
        return [places[id(tensor)] for tensor in self.reading.tensors]

    def replace(self, stubs: list[fx.Node], plan: Plan) -> None:
        def batchops_derivatives(inputs: list[Tensor], operands: list[Any]) -> list[Tensor]:
            return list(plan(inputs, operands))

        graph, originals = stubs[0].graph, [node.args[0] for node in self.inputs]
        with graph.inserting_before(stubs[0]):
            call = graph.call_function(batchops_derivatives, (originals, self.operands))  # type: ignore[arg-type]
        call.meta["example_value"] = list(map(_example, stubs))
        for index, stub in enumerate(stubs):
            stub.op, stub.target, stub.args = "call_function", operator.getitem, (call, index)


def _bind(function: Callable[..., Any], operands: Sequence[Any]) -> Callable[..., Any]:
    return lambda *inputs: function(*inputs, *operands)


def _nodes(context: ComptimeContext, local: str) -> list[fx.Node]:
    return [proxy.node for proxy in context.get_local(local).as_proxy()]  # type: ignore[union-attr]


def _plan_derivatives(context: ComptimeContext) -> None:
    request = Request(*context.get_local("fields").as_python_constant())
    recording = _Recording(context, [])
    function, sources = recording.function, recording.fused_sources()
    plan: Plan
    if sources is not None:
        fused = recording.reading.fuse(request, direct=False)[0]

        def plan(inputs: Sequence[Tensor], operands: Sequence[Any]) -> Sequence[Tensor]:
            return fused(inputs, [operands[at] for at in sources])
    else:
        method: Method = recording.reading.method

        def plan(inputs: Sequence[Tensor], operands: Sequence[Any]) -> Sequence[Tensor]:
            return differentiate_model(_bind(function, operands), inputs, request, method)

    recording.replace(_nodes(context, "stubs"), plan)


def _plan_parameter_jacobian(context: ComptimeContext) -> None:
    chosen = _nodes(context, "chosen")
    if not chosen:
        context.graph_break("parameter_jacobian is compiled only for an nn.Module or an MLP")
    recording = _Recording(context, chosen)
    ids = {id(_passed_in(node)) for node in chosen} - {id(None)}
    given = [x for x in map(_passed_in, recording.operands) if isinstance(x, Tensor)]
    if any(is_computed_from(x, ids) for x in given):
        context.graph_break("the model reads a tensor computed from a parameter before the call")
    function, sources, count = recording.function, recording.fused_sources(), len(chosen)
    reading = recording.reading
    fused = None if sources is None else fuse_parameters(reading, recording.stand_ins[:count])
    method = reading.method

    def plan(inputs: Sequence[Tensor], operands: Sequence[Any]) -> Sequence[Tensor]:
        if fused is not None and sources is not None:
            return fused(inputs, [operands[at] for at in (*range(count), *sources)])

        def call(inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
            return function(*inputs, *tensors, *operands[count:])

        return general_parameter_jacobians(call, inputs, operands[:count], method, verify=False)

    recording.replace(_nodes(context, "stubs"), plan)


def _stubs(output: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Tensors that have the results' shapes, and require gradients if the results will."""
    total = widen_under_autocast(output).sum()
    zeros = [total.new_zeros((*output.shape[:-1], *shape)) for shape in shapes]
    return [total * zero for zero in zeros]


def _record(model: Callable[..., Any], inputs: tuple[Tensor, ...], options: Sequence[Any]) -> Any:
    """The comptime callbacks read this function's variables by name."""
    check_call(model, inputs)
    # Dynamo drops no_grad blocks and custom backward passes where no gradient is being tracked.
    with torch.enable_grad():
        copies = [x + _TRACKED for x in inputs]
        output = join_outputs(model(*copies), inputs[0].shape[:-1]).clone()
    width = operator.index(output.shape[-1])
    if options:
        want, wrt, outputs = options
        request = make_request(want, wrt, outputs, inputs, width)
        fields = (request.want, request.wrt, request.outputs)  # noqa: F841
        stubs = _stubs(output, [request.shape_of(name) for name in want])
        comptime(_plan_derivatives)
        return stubs
    named = own_parameters(model) or {}
    chosen = list(named.values())
    stubs = _stubs(output, [(width, *parameter.shape) for parameter in chosen])
    comptime(_plan_parameter_jacobian)
    return dict(zip(named, stubs, strict=True))


def capture(
    eager: Callable[..., Any],
    model: Callable[..., Any],
    inputs: tuple[Tensor, ...],
    *options: Any,
) -> Any:
    """Stands in for `eager(model, inputs, *options)`; parameter_jacobian has no options."""
    if not torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(eager)(model, inputs, *options)
    # Dynamo cannot resume inside a loop, so a graph break leads to the line above, not to stubs.
    for _ in range(1):
        results = _record(model, inputs, options)
    return results
