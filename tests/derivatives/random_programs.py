"""Random layer programs, and their derivatives by autograd."""

import random
from dataclasses import dataclass, replace

import torch

from batchops._derivatives.fused import prepare
from batchops._derivatives.interpret import run_steps
from batchops._derivatives.program import (
    Activation,
    Add,
    Columns,
    Function,
    Input,
    Linear,
    Multiply,
    Parameter,
    Program,
    Request,
)

QUANTITIES = ("value", "jacobian", "divergence", "laplacian", "hessian_diagonal", "hessian")

CONSTANTS = {
    Function.SIN: (1.7, 0.0),
    Function.COS: (-0.8, 0.0),
    Function.SOFTPLUS: (1.5, 2.0),
    Function.LEAKY_RELU: (0.2, 0.0),
    Function.ELU: (1.6, 1.05),
    Function.AFFINE: (-0.7, 0.3),
}


@dataclass
class Case:
    program: Program
    request: Request
    inputs: list[torch.Tensor]
    parameters: list[torch.Tensor]

    @property
    def tensors(self):
        return [*self.inputs, *self.parameters]

    def with_tensors(self, tensors):
        count = len(self.inputs)
        return replace(self, inputs=list(tensors[:count]), parameters=list(tensors[count:]))

    def map(self, convert):
        return self.with_tensors([convert(tensor) for tensor in self.tensors])

    def to(self, dtype):
        return self.map(lambda tensor: tensor.detach().to(dtype).requires_grad_())

    def on(self, device):
        return self.map(lambda tensor: tensor.detach().to(device).requires_grad_())

    def fused(self):
        return list(prepare(self.program, self.request)(self.inputs, self.parameters))

    def parameter_jacobian(self, needed):
        prepared = prepare(self.program, self.request)
        return prepared.parameter_jacobian(self.inputs, self.parameters, needed)

    def by_autograd(self):
        """Nested autograd, one column at a time. Its results are differentiable."""
        wrt, outputs = list(self.request.wrt), list(self.request.outputs)
        x = torch.cat(self.inputs, -1)
        x = x if x.requires_grad else x.requires_grad_()
        parts = x.split([part.shape[-1] for part in self.inputs], -1)
        value = run_steps(self.program, parts, self.parameters)[-1][..., outputs]

        def derive(tensor):
            columns = tensor.reshape(x[..., 0].numel(), -1).unbind(-1)
            rows = [gradients_of([column.sum()], [x], create_graph=True)[0] for column in columns]
            return torch.stack(rows, -2)[..., wrt].reshape(*tensor.shape, len(wrt))

        jacobian = derive(value)
        results = {"value": value, "jacobian": jacobian}
        results["divergence"] = jacobian.diagonal(0, -2, -1).sum(-1)
        if not set(self.request.want) <= set(results):
            results["hessian"] = derive(jacobian)
            results["hessian_diagonal"] = results["hessian"].diagonal(0, -2, -1)
            results["laplacian"] = results["hessian_diagonal"].sum(-1)
        return [results[name] for name in self.request.want]


def gradients_of(results, tensors, *, create_graph=False):
    """The gradients of a fixed, uneven weighting of `results`; zero where there is no path."""
    loss = sum(0 * tensor.sum() for tensor in tensors)
    for result in results:
        weights = torch.arange(result.numel()).reshape(result.shape).cos().bfloat16()
        loss = loss + (result * weights.to(result)).sum()
    return torch.autograd.grad(loss, tensors, create_graph=create_graph, retain_graph=True)


def made_positive(width, last):
    return [Multiply(width, last, last), Activation(width, last + 1, Function.AFFINE, 1.0, 0.5)]


def mlp(widths, batch, want, function=Function.TANH):
    """A float64 chain of linear layers, with every column chosen."""
    generator = torch.Generator().manual_seed(0)
    steps, parameters = [Input(widths[0], 0)], []
    for width in widths[1:]:
        depth = steps[-1].width
        if parameters and function == Function.RSQRT:
            steps += made_positive(depth, len(steps) - 1)
        if parameters:
            steps.append(Activation(depth, len(steps) - 1, function, *CONSTANTS.get(function, ())))
        steps.append(Linear(width, len(steps) - 1, len(parameters), len(parameters) + 1))
        parameters.append(torch.randn(width, depth, generator=generator) / depth**0.5)
        parameters.append(torch.randn(width, generator=generator) / 2)
    request = Request(tuple(want), tuple(range(widths[0])), tuple(range(widths[-1])))
    inputs = [torch.randn(*batch, widths[0], generator=generator)]
    return Case(tuple(steps), request, inputs, parameters).to(torch.float64)


def random_case(seed):
    """A float64 program with every kind of step, shared weights and unused tensors."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    while True:
        case = draw_case(rng, generator)
        # Repeated products can grow until rounding swamps any comparison.
        values = run_steps(case.program, case.inputs, case.parameters)
        if all(value.abs().max() < 30 for value in values):
            return case


def draw_case(rng, generator):
    batch = rng.choice([(), (1,), (2,), (3, 2), (9,), (17,), (33,), (2, 5, 7), (150,)])
    widths = [rng.choice([1, 1, 2, 3, 7, 18]) for _ in range(rng.randint(1, 3))]
    inputs = [torch.randn(*batch, width, generator=generator) for width in widths]
    steps = [Input(width, index) for index, width in enumerate(widths)]
    parameters = []

    def parameter(*shape):
        alike = [index for index, tensor in enumerate(parameters) if tensor.shape == shape]
        if alike and rng.random() < 0.4:
            return rng.choice(alike)
        parameters.append(torch.randn(shape, generator=generator) / shape[-1] ** 0.5)
        return len(parameters) - 1

    def columns(sources):
        picks = []
        for source in sources:
            width = steps[source].width
            features = rng.choice(
                [
                    range(width),
                    range(width),
                    range(width // 2, width),
                    rng.choices(range(width), k=3),
                ]
            )
            picks += [(source, feature) for feature in features]
        return Columns(len(picks), tuple(picks))

    steps.append(columns(range(len(inputs))))
    for _ in range(rng.randint(0, 12)):
        last, width = len(steps) - 1, steps[-1].width
        kind = rng.choice(
            ["linear"] * 4 + ["activation"] * 4 + ["join", "join", "scale", "columns"]
        )
        if kind == "linear":
            rows = rng.choice([width, 1, 2, 5, 8, 16, 21, 32, 67])
            bias = parameter(rows) if rng.random() < 0.7 else None
            steps.append(Linear(rows, last, parameter(rows, width), bias))
        elif kind == "activation":
            function = rng.choice(list(Function))
            if function == Function.EXP:
                steps.append(Activation(width, last, Function.TANH))
            elif function == Function.RSQRT:
                steps += made_positive(width, last)
            steps.append(Activation(width, len(steps) - 1, function, *CONSTANTS.get(function, ())))
        elif kind == "columns":
            steps.append(columns([rng.randrange(len(steps)), last]))
        else:
            if kind == "scale":
                steps.append(Parameter(width, parameter(width)))
            other = rng.choice([index for index, step in enumerate(steps) if step.width == width])
            steps.append(rng.choice([Add, Multiply])(width, last, other))

    def choose(total, count):
        if count is None and total <= 8 and rng.random() < 0.6:
            return tuple(range(total))
        return tuple(rng.choices(range(total), k=count or rng.choice([1, 1, 2, 6])))

    want = tuple(rng.sample(QUANTITIES, rng.choice([1, 1, 2, 3])))
    wrt = choose(sum(widths), None)
    outputs = choose(steps[-1].width, len(wrt) if "divergence" in want else None)
    return Case(tuple(steps), Request(want, wrt, outputs), inputs, parameters).to(torch.float64)
