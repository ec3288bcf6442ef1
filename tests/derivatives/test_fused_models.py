"""Models, written as people write them, that must run fused and agree with autograd."""

import functools
import math
import random

import numpy as np
import pytest
import torch
from model_checks import Net, around, assert_close, assert_matches, by_autograd, chain, points
from torch import nn
from torch.nn import functional as F

import batchops

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")

ACTIVATIONS = [
    *(nn.Tanh(), nn.Sigmoid(), nn.Softplus(), nn.Softplus(3, 1), nn.SiLU(), nn.GELU()),
    *(nn.GELU("tanh"), nn.ReLU(), nn.LeakyReLU(0.2), nn.ELU(0.7), nn.SELU(), nn.CELU(0.5)),
    *(nn.Mish(), nn.Identity(), nn.Dropout(0.5).eval(), nn.Dropout(0.0)),
    *(torch.tanh, F.tanh, torch.sin, torch.cos, F.relu, F.silu, torch.special.expit, torch.abs),
    lambda h: torch.sin(3 * h),
    lambda h: (h * math.pi).cos(),
    lambda h: h * h.sigmoid(),
    lambda h: torch.exp(-(h**2) / 2),
    *(nn.Softplus(-2, 1), nn.Softplus(2, math.inf), nn.LogSigmoid()),
]


def assert_fused(model, *inputs, **options):
    explanation = batchops.explain(model, *inputs)
    assert explanation.fused and explanation.reread is None, explanation
    assert_matches(model, *inputs, **options)


def parameter(*shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


def in_place(self, h):
    g = h * 2
    g += 1
    g[:, :2] *= 3
    g[:, 5] = h[:, 0]
    g[:, 4:5] = 0.5
    return F.relu(g.sub_(0.3), inplace=True) + g


def fill_zeros(self, h):
    out = torch.zeros_like(h)
    out[..., 0] = h[..., 1]
    out[..., 1:3] = -torch.sin(h[..., :2])
    return out


def fill_blank(self, h):
    out = torch.zeros(len(h), 6, dtype=h.dtype).to(h.device)
    out[:, 0::2] = h[:, :3].sin()
    out[:, 1:3] += h[:, 3:5]
    total = h.new_ones(h.shape)
    for k in (1, 2):
        total *= (k * out).cos()
    return total + out


def grow_from_empty(self, h):
    out = torch.tensor([])
    for k in (1, 2):
        out = torch.cat([out, (k * h[:, :3]).sin()], 1)
    return out


def running_norm():
    norm = nn.BatchNorm1d(6)
    norm(torch.randn(8, 6) * 2 + 1)
    return norm.eval()


MIDDLES = {
    "shift and scale": lambda s, h: (1 - 2 * h) / 3 - 0.5 + np.float64(2) * -h,
    "bounds": lambda s, h: 2 * (h - s.low) / (s.high - s.low) - 1,
    "tensor first": lambda s, h: s.low - s.slope * h + torch.sub(s.high, h, alpha=2),
    "learnable slope": lambda s, h: torch.sin(10 * s.slope * h) + h / s.vector.exp(),
    "powers": lambda s, h: h**2 + h.pow(3) - torch.square(h) * h**5.0,
    "matrix": lambda s, h: h @ s.matrix + s.vector + torch.mm(h, s.matrix.T),
    "addmm": lambda s, h: torch.addmm(s.vector, h, s.matrix),
    "vector product": lambda s, h: (h @ s.vector)[:, None] * h,
    "masked weights": lambda s, h: F.linear(h, s.matrix.tril() * s.slope, s.vector[:1]),
    "fourier": lambda s, h: torch.cat([f(2 * np.pi * h @ s.matrix[:, :3]) for f in s.waves], -1),
    "bands": lambda s, h: (h[..., :2, None] * 2.0 ** torch.arange(3)).sin().flatten(-2),
    "slices": lambda s, h: torch.cat([h[:, 0:1] * h[:, 1:], h[..., 0].unsqueeze(-1)], dim=1),
    "lists": lambda s, h: h[:, [5, 0, 0, 1, -2, 3]] + h[:, s.order] + h.index_select(1, s.order),
    "unbind and stack": lambda s, h: torch.stack([a * h[:, 0] for a in h.unbind(-1)], 1),
    "split": lambda s, h: torch.hstack([*h.split([1, 5], 1)[::-1]]) * torch.cat(h.split(4, 1), 1),
    "gate": lambda s, h: torch.mul(*h.chunk(2, dim=-1)).repeat(1, 2),
    "column_stack": lambda s, h: torch.column_stack([h[:, 5], h.narrow(1, 0, 5)]),
    "views": lambda s, h: h.view(h.size(0), 2, -1).transpose(1, 2).reshape(-1, 6).flip(1),
    "squeeze": lambda s, h: h.unsqueeze(1).squeeze(1).roll(2, 1) * h[:, :1].squeeze()[:, None],
    "sums": lambda s, h: h - h.mean(1, keepdim=True) + (h * h).sum(axis=-1)[:, None],
    "constant column": lambda s, h: torch.cat([h[:, 1:], torch.ones_like(h[:, :1]) * s.slope], 1),
    "new column": lambda s, h: torch.cat([h[:, 1:], h.new_ones(h.shape[0], 1)], 1),
    "expanded code": lambda s, h: torch.cat([h[:, 2:], s.vector[:2].expand(len(h), -1)], 1),
    "conversions": lambda s, h: h.to(s.low).double().contiguous() * s.order.type_as(h).to(h.device),
    "new tensor": lambda s, h: h * torch.tensor([1.0, 2, 3, 4, 5, 6]) + torch.tensor(2),
    "numpy": lambda s, h: h * torch.from_numpy(s.array) + torch.Tensor(s.array).double(),
    "new module": lambda s, h: nn.Softplus(2)(nn.Flatten()(h)),
    "batch norm in eval mode": lambda s, h: s.norm(h),
    "rms norm": lambda s, h: F.rms_norm(h, (6,), s.vector) + F.rms_norm(h, [6], eps=0.1),
    "norm by hand": lambda s, h: h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6),
    "in place": in_place,
    "fill zeros": fill_zeros,
    "fill a new tensor": fill_blank,
    "grow from empty": grow_from_empty,
    "einsum": lambda s, h: (
        torch.einsum("bi,ji->bj", h, s.matrix) + torch.einsum("ji,...j", s.matrix, h)
    ),
    "einsum of bands": lambda s, h: torch.einsum("bi,j->bji", h[:, :2], s.vector[:3]).flatten(1),
    "einsum of blocks": lambda s, h: torch.einsum(
        "bij,kjli->blk", h.view(-1, 2, 3), s.matrix.view(2, 3, 3, 2)
    ).flatten(1),
    "quadratic form": lambda s, h: torch.einsum("bi,ij,bj->b", [h, s.matrix, h])[:, None] * h,
    "channel dropout": lambda s, h: F.feature_alpha_dropout(F.dropout1d(h, training=False)),
    "outer": lambda s, h: torch.outer(h[:, 0], s.vector),
    "matrix on the left": lambda s, h: (s.matrix @ h.T + s.vector[:, None]).tanh().t(),
    "column vectors": lambda s, h: (s.matrix @ h.unsqueeze(-1)).squeeze(-1),
    "rows": lambda s, h: torch.vstack([a * h.T[0] for a in [*h.T]]).T,
    "joined rows": lambda s, h: torch.cat([h.T[4:], h.mT[:4]]).transpose(1, 0),
    "stacked sum": lambda s, h: (
        torch.stack([h, h.sin()]).sum(0) * torch.stack([h, h * h]).mean(dim=0)
    ),
    "permute": lambda s, h: h.view(-1, 2, 3).permute(0, 2, 1).reshape_as(h),
    "repeats": lambda s, h: h[:, :3].repeat_interleave(2, -1) * h[:, :2].tile(3),
    "more splits": lambda s, h: (
        torch.cat(h.tensor_split(4, 1)[::-1], 1) * torch.cat(h.hsplit([1])[::-1], 1)
    ),
    "pad": lambda s, h: F.pad(h[:, :3], (1, 2), value=0.5) + F.pad(h[:, 1:], (0, 1)),
    "gates": lambda s, h: torch.lerp(h, h.addcmul(h, s.vector, value=2), F.glu(h.repeat(1, 2))),
    "window": lambda s, h: h**0 + (1 - h**2).prod(-1, keepdim=True) * +h,
    "more conversions": lambda s, h: torch.atleast_2d(torch.as_tensor(h.type(torch.DoubleTensor))),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_ways_of_writing_a_layer(name):
    model = around(
        MIDDLES[name],
        slope=parameter(),
        vector=parameter(6),
        matrix=parameter(6, 6),
        low=-torch.rand(6).double(),
        high=torch.rand(1, 6).double(),
        order=torch.randperm(6),
        array=np.arange(6.0),
        waves=(torch.sin, torch.cos),
        norm=running_norm(),
    )
    for batch in (5, 6, 2):
        assert_fused(model, points(batch, 3))


@pytest.mark.parametrize("index", range(len(ACTIVATIONS)))
def test_activations(index):
    assert_fused(around(lambda s, h: s.act(2 * h), act=ACTIVATIONS[index]), points(7, 3))


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_layer_norm_over_some_dims(shape):
    def by_hand(x):
        h, dims = model.a(x).view(-1, 2, 3), tuple(range(-len(shape), 0))
        h = (h - h.mean(dims, True)) / (h.var(dims, False, True) + 0.01).sqrt()
        return model.b(torch.tanh(h * model.norm.weight + model.norm.bias).flatten(1))

    model = around(lambda s, h: s.norm(h.view(-1, 2, 3)).flatten(1), norm=nn.LayerNorm(shape, 0.01))
    for each in model.norm.parameters():
        nn.init.normal_(each)
    assert_fused(model, points(20, 3), reference=by_hand)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_rms_norm_has_torchs_default_eps(dtype):
    model, x = nn.RMSNorm(4, dtype=dtype), (1e-4 * points(5, 4)).to(dtype)
    assert batchops.explain(model, x).fused
    torch.testing.assert_close(batchops.value_and_jacobian(model, x)[0], model(x))


def test_layer_norm_of_the_wrong_shape_or_over_the_batch_is_refused():
    with pytest.raises(RuntimeError, match="normalized_shape"):
        batchops.jacobian(nn.LayerNorm(1, elementwise_affine=False), points(5, 4))
    with pytest.raises(ValueError, match="mixes the samples"):
        batchops.jacobian(nn.LayerNorm((5, 4)).double(), points(5, 4))


class RandomNet(nn.Module):
    """A random graph of layers over several inputs."""

    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        self.inputs = [choose.randint(1, 2) for _ in range(choose.randint(1, 2))]
        self.layers, self.steps, widths = nn.ModuleList(), [], list(self.inputs)
        for _ in range(choose.randint(2, 9)):
            kind = choose.choice(
                ["linear", "linear", "activate", "cat", "add", "multiply", "again"]
            )
            other = choose.randrange(len(widths))
            source, width = widths[-1], choose.choice([1, 3, 8, 17])
            if kind in ("add", "multiply"):
                source, width = widths[other], choose.choice([1, widths[-1]])
            layer = nn.Linear(source, source if kind == "again" else width, choose.random() < 0.7)
            norm = [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm, *[None] * 6]
            wrap = choose.choice(norm)
            self.layers.append(wrap(layer) if wrap else nn.Sequential(layer))
            self.steps.append((kind, other, choose.choice(ACTIVATIONS)))
            widths.append(
                {"linear": width, "cat": widths[-1] + widths[other]}.get(kind, widths[-1])
            )
        self.head = nn.Linear(widths[-1], choose.randint(1, 3))
        self.double()

    def forward(self, *inputs):
        values = list(inputs)
        for layer, (kind, other, activation) in zip(self.layers, self.steps, strict=True):
            h = values[-1]
            if kind == "linear":
                h = activation(layer(h))
            elif kind == "activate":
                h = activation(h)
            elif kind == "again":
                h = layer(activation(layer(h)))
            elif kind == "cat":
                h = torch.cat([h, values[other]], -1)
            else:
                h = h + layer(values[other]) if kind == "add" else h * layer(values[other])
            values.append(h)
        return self.head(values[-1])


@pytest.mark.parametrize("seed", range(60))
def test_random_models(seed):
    model = RandomNet(seed)
    batch = [(5,), (1,), (), (2, 3), (19,)][seed % 5]
    assert_fused(model, *[points(*batch, width) for width in model.inputs])


class Trainer:
    def __init__(self):
        self.net, self.scale = chain(2, 8, 2), 0.5

    def fields(self, x, t):
        u, v = self.net(torch.cat([x, t], 1)).unbind(1)
        return x[:, 0] * (1 - x[:, 0]) * u, self.scale * v


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.activation, self.fc0, self.fc1 = "tanh", nn.Linear(3, 4), nn.Linear(4, 2)
        self.double()

    def forward(self, x):
        for index in range(2):
            x = getattr(torch, self.activation)(getattr(self, f"fc{index}")(x))
        return x

    def train_step(self):
        return random.random()


def test_layers_found_by_name():
    assert_fused(Named(), points(4, 3))


def test_model_that_detaches_its_input_for_autograd():
    net = chain(3, 8, 2)
    assert_fused(lambda x: net(x.clone().detach().requires_grad_()), points(4, 3), reference=net)


def test_callables():
    net, trainer, x = chain(3, 8, 2), Trainer(), points(4, 3)
    weights = {name: (2 * p).detach().requires_grad_() for name, p in net.named_parameters()}
    assert_fused(lambda t: net(t), x, parameters=list(net.parameters()))
    assert_fused(net.forward, x)
    assert_fused(lambda t: t, x)
    assert_fused(lambda t: net(t).view(-1, 2, 1), x)
    assert_fused(trainer.fields, points(4, 1), points(4, 1))
    assert_fused(functools.partial(lambda k, t, shift: net(k * t + shift), 2, shift=1), x)
    assert_fused(
        lambda t: torch.func.functional_call(net, weights, (t,)), x, parameters=weights.values()
    )


@pytest.mark.parametrize("batch", [(1,), (4,), (2, 3)])
def test_reshapes_of_the_batch(batch):
    net, x = chain(3, 8, 1), points(*batch, 3)
    assert_fused(lambda t: net(t).squeeze(), x)
    assert_fused(lambda t: net(t.reshape(-1, 3)).reshape(*t.shape[:-1], 1), x)


def test_tensors_with_a_row_for_each_sample_are_held_constant():
    net, time = chain(4, 8, 3), points(5, 1).requires_grad_()
    weight = points(5).requires_grad_()
    assert_fused(
        lambda x: net(torch.cat([x, time], 1)) * weight[:, None],
        points(5, 3),
        parameters=[time, weight],
    )


@pytest.mark.parametrize(
    "spread",
    [
        lambda z, x: z.expand(len(x), -1),
        lambda z, x: z[None].repeat(len(x), 1),
        lambda z, x: z * torch.ones(len(x), 1).to(x),
        lambda z, x: (x.new_full((len(x), 2), 0.5) - z).sin(),
    ],
)
def test_code_shared_by_all_samples_is_not_stored_for_each(spread):
    model = Net(
        lambda s, x: s.net(torch.cat([x, spread(s.code, x)], 1)),
        code=parameter(2),
        net=chain(5, 4, 1),
    )
    for batch in (7, 2, 1):
        assert_fused(model, points(batch, 3))
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        x = points(7, 3)
        batchops.laplacian(model, x).sum().backward()
    assert not [event.name for event in profile.events() if [7, 2] in event.input_shapes]


def test_mlp_of_plain_tensors():
    weights = [points(5, 3).requires_grad_(), points(2, 5).requires_grad_()]
    bias = points(5).requires_grad_()
    assert_fused(
        batchops.MLP(weights, [bias, None], "silu"),
        points(4, 3),
        parameters=[*weights, bias],
        reference=lambda x: F.silu(x @ weights[0].T + bias) @ weights[1].T,
    )


def test_second_order_in_normalised_weights():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 3).double())
    x, names = points(2, 2), [name for name, _ in layer.named_parameters()]

    def laplacian(*weights):
        swapped = dict(zip(names, weights, strict=True))
        return batchops.laplacian(lambda t: torch.func.functional_call(layer, swapped, t).sin(), x)

    assert torch.autograd.gradgradcheck(laplacian, list(layer.parameters()))


def test_chosen_columns_of_several_inputs():
    net = Net(lambda s, x, t: s.net(torch.cat([x, t], -1)), net=chain(3, 8, 4))
    x, t = points(5, 2), points(5, 1)
    value, jacobian, hessian = by_autograd(net, x, t)
    for model in (net, lambda x, t: net(x, t).erf().erfinv()):
        assert_close(batchops.jacobian(model, x, t, wrt=-1), jacobian[..., 2:])
        assert_close(
            batchops.hessian(model, x, t, wrt=[2, 0]), hessian[..., [2, 0], :][..., [2, 0]]
        )
        assert_close(
            batchops.divergence(model, x, t, wrt=slice(2), outputs=torch.tensor([3, 1])),
            jacobian[:, 3, 0] + jacobian[:, 1, 1],
        )
        found = batchops.derivatives(model, x, t, outputs=np.array([1]), wrt=range(1, 3))
        assert_close(found.value, value[:, 1:2])
        assert_close(found.hessian_diagonal, hessian.diagonal(0, -2, -1)[:, 1:2, 1:])
        assert found.hessian is None


def test_model_that_scales_its_input_in_place():
    net, x = chain(3, 4, 2), points(4, 3)
    before = x.clone()
    assert_fused(lambda t: net(t.sub_(1).mul_(2)), x)
    batchops.jacobian(lambda t: net(t.sub_(1)), x)
    assert torch.equal(x, before)


def test_explain_prints_the_layers(capsys):
    model = around(lambda s, h: torch.sin(30 * h))
    explanation = batchops.explain(model, points(4, 3))
    assert batchops.explain(model, points(4, 3), quiet=True) == explanation
    text = capsys.readouterr().out
    assert text == f"{explanation}\n" and "a.weight" in text
    steps = [line.split("=")[1].split("width")[0].strip() for line in text.splitlines()[1:]]
    assert text.startswith("fused")
    assert steps == ["input 0", "linear(%0)", "sin(%1, 30)", "tanh(%2)", "linear(%3)"]


@pytest.mark.parametrize(("scale", "eps"), [(0.0, 1e-12), (1e8, 1e-5), (1e9, 1e-5)])
def test_a_norm_keeps_the_range_of_float32(scale, eps):
    first, norm, last = nn.Linear(3, 8, bias=False), nn.LayerNorm(8, eps), nn.Linear(8, 2)
    model, x = nn.Sequential(first, norm, nn.Tanh(), last), torch.randn(5, 3)
    x[0] *= scale
    x[1:] *= max(scale, 1)

    def hessian_and_gradient(model, x):
        hessian = batchops.hessian(model, x)
        return hessian, torch.autograd.grad(hessian.sum(), model[0].weight)[0]

    found = hessian_and_gradient(model, x)
    for got, exact in zip(found, hessian_and_gradient(model.double(), x.double()), strict=True):
        assert (got - exact).abs().max() <= 1e-4 * exact.abs().max()


def test_rsqrt_at_the_ends_of_its_range():
    x = torch.tensor([[0.0], [1e-30], [1e38], [torch.inf], [-1.0]])
    value, _ = batchops.value_and_jacobian(torch.rsqrt, x)
    torch.testing.assert_close(value, x.rsqrt(), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["hessian", "hessian_diagonal", "divergence", "laplacian"])
def test_an_empty_batch_gives_zero_gradients(name):
    model = nn.Sequential(nn.Linear(33, 17), nn.Tanh(), nn.Linear(17, 33))
    for _ in range(10):  # this shape has matrices that are derived once a call
        total = getattr(batchops, name)(model, torch.randn(0, 33)).sum()
        assert not torch.autograd.grad(total, model[0].weight)[0].any()
