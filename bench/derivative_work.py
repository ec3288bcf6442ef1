"""A derivative of a stack of layers, as a workload."""

import copy
import functools
import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import batchops
import derivative_peers as peers
from batchops._derivatives.arguments import make_request
from batchops._derivatives.encoding import encode
from batchops._derivatives.reading import Reading
from workload import COMPILED, EAGER, LOOP, OP, Workload, compiled, lazily

WANTS = {
    "value_and_jacobian": ("value", "jacobian"),
    "derivatives": ("value", "jacobian", "hessian_diagonal"),
}
# Of the error's norm. Peers round half types at every step, which can cross a ReLU's kink.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 3e-3, torch.float16: 0.1, torch.bfloat16: 0.3}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@dataclass(eq=False)
class Derivative(Workload):
    """With `backward`, the result is the parameters' gradients of half the sum of squares."""

    widths: tuple
    batch: int
    function: str = "jacobian"
    dtype: torch.dtype = torch.float32
    activation: str = "tanh"
    backward: bool = False
    layout: str = "dense"  # of the input; or "transposed" or "sliced"
    as_mlp: bool = False
    layer_norm: bool = False
    slow_peers: bool = True  # those that take long to run or compile, and rarely win
    loop: bool = False

    family = "derivatives"
    device_types = ("cpu", "cuda", "mps")

    def __str__(self):
        notes = {
            self.dtype_name: self.dtype != torch.float32,
            self.activation: self.activation != "tanh",
            self.layout: self.layout != "dense",
            "MLP": self.as_mlp,
            "LayerNorm": self.layer_norm,
            "and backward": self.backward,
        }
        runs = [(width, len(list(same))) for width, same in itertools.groupby(self.widths[1:-1])]
        hidden = [f"{width}x{count}" if count > 1 else str(width) for width, count in runs]
        net = "-".join([str(self.widths[0]), *hidden, str(self.widths[-1])])
        return " ".join([net, "at", str(self.batch), *(note for note in notes if notes[note])])

    @property
    def dtype_name(self):
        return str(self.dtype).removeprefix("torch.")

    @property
    def want(self):
        return WANTS.get(self.function, (self.function,))

    @functools.cached_property
    def model(self):
        if self.device.type == "mps" and self.dtype == torch.float64:
            pytest.skip("MPS has no float64")
        layers = []
        for shape in itertools.pairwise(self.widths):
            if layers and self.layer_norm:
                layers.append(nn.LayerNorm(shape[0], elementwise_affine=False))
            if layers:
                layers.append(Apply(peers.TORCH.activations[self.activation]))
            layers.append(nn.Linear(*shape))
        net = nn.Sequential(*layers).to(self.device, self.dtype)
        parameters = list(net.parameters())
        mlp = batchops.MLP(parameters[::2], parameters[1::2], self.activation)
        return mlp if self.as_mlp else net

    @functools.cached_property
    def parameters(self):
        return [parameter for _, parameter in self.model.named_parameters()]

    @functools.cached_property
    def x(self):
        wider = torch.randn(self.batch, self.widths[0] + 3).to(self.device, self.dtype)
        x = wider[:, 2:-1]
        return {"dense": x.contiguous(), "transposed": x.T.contiguous().T, "sliced": x}[self.layout]

    def forward(self, xp, parameters, x):
        """The model in another library's functions, with weights of shape [in, out]."""
        *hidden, last = zip(parameters[::2], parameters[1::2], strict=True)
        for layer in hidden:
            x = xp.linear(x, *layer)
            x = xp.activations[self.activation](xp.normalise(x) if self.layer_norm else x)
        return xp.linear(x, *last)

    def as_list(self, result):
        if isinstance(result, batchops.Derivatives):
            return [getattr(result, name) for name in self.want]
        if isinstance(result, dict):
            return list(result.values())
        return [result] if isinstance(result, torch.Tensor) else list(result)

    def with_backward(self, call):
        def step():
            results = [each for each in self.as_list(call()) if each.requires_grad]
            seeds = [each.detach() for each in results]
            return torch.autograd.grad(results, self.parameters, seeds, allow_unused=True)

        return step

    def through(self, interface):
        call = functools.partial(getattr(batchops, self.function), self.model, self.x)
        if interface == COMPILED:
            function, model = call.func, self.model
            call = functools.partial(compiled(lambda x: function(model, x)), self.x)
        elif interface == OP:
            call = self._op_call()
        return self.with_backward(call) if self.backward else call

    def _op_call(self):
        of_parameters, inputs = self.function == "parameter_jacobian", (self.x,)
        want = ("value",) if of_parameters else self.want
        request = make_request(want, None, None, inputs, self.widths[-1])
        reading = Reading(self.model, inputs)
        tensors = reading.traced.replay(reading.tensors)
        arguments = encode(reading.traced.program, request), list(inputs), tensors
        if of_parameters:
            chosen = list(range(len(tensors)))
            return functools.partial(torch.ops.batchops.parameter_jacobian, *arguments, chosen)
        return functools.partial(torch.ops.batchops.derivatives, *arguments)

    def _peers(self):
        cheaper = "jacfwd" if self.widths[0] <= self.widths[-1] else "jacrev"
        has_modes = bool({"jacobian", "hessian"} & {*self.want})
        modes = ("jacfwd", "jacrev") if self.slow_peers and has_modes else (cheaper,)
        found = {}
        for mode in modes:
            suffix = f" {mode}" if has_modes else ""
            found[f"jax{suffix}"] = functools.partial(peers.jax_transforms, inner=mode)
            if self.slow_peers or self.function == "parameter_jacobian":
                found[f"torch.func{suffix}"] = functools.partial(peers.torch_func, inner=mode)
        if not self.layer_norm:
            found |= {"chain rule": peers.chain_rule, "jax chain rule": peers.jax_chain_rule}
        if self.slow_peers and not self.layer_norm:
            found["chain rule compiled"] = functools.partial(peers.chain_rule, mode="default")
            found["chain rule in CUDA graphs"] = peers.chain_rule_in_cuda_graphs
        if self.slow_peers and self.function == "hessian":
            found["torch.func jacrev twice"] = peers.reverse_over_reverse
        if self.function == "laplacian" and self.widths[0] <= 3:
            found["jax nested jvp"] = peers.jax_nested_jvp
        if self.loop:
            loops = {"jacobian": peers.backward_for_each_output, "laplacian": peers.nested_autograd}
            found[LOOP] = loops[self.function]
        return found

    def contenders(self):
        ours = {name: lazily(self.through, name) for name in (EAGER, OP, COMPILED)}
        return ours | {name: lazily(build, self) for name, build in self._peers().items()}

    @functools.cached_property
    def expected(self):
        """From batchops in float64 on the CPU, so the peers check it as it checks them."""
        exact = Derivative(self.widths, self.batch, self.function, backward=self.backward)
        exact.model, exact.x = copy.deepcopy(self.model), self.x.cpu().double()
        for parameter in exact.parameters:
            parameter.data = parameter.data.cpu().double()
        return [each.detach() for each in self.as_list(exact.through(EAGER)())]

    def check(self, contender, result):
        errors, sizes = [], []
        for index, (got, wanted) in enumerate(
            zip(self.as_list(result), self.expected, strict=True)
        ):
            if got is None:
                got = torch.zeros_like(wanted)
            elif not isinstance(got, torch.Tensor):
                got = torch.from_numpy(np.asarray(got).astype(np.float64))
                of_parameters = self.backward or self.function == "parameter_jacobian"
                got = got.mT if of_parameters and index % 2 == 0 else got
            assert got.shape == wanted.shape
            errors.append(torch.dist(got.detach().cpu().double(), wanted))
            sizes.append(wanted.norm())
        limits = torch.finfo(self.dtype)  # float16 rounds small gradients to its least subnormal
        underflow = limits.tiny * limits.eps * sum(each.numel() ** 0.5 for each in self.expected)
        assert sum(errors) <= TOLERANCES[self.dtype] * sum(sizes) + underflow
