"""Describes the build, and compares every op with plain torch."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

import batchops
from batchops._native import ISA

# Row 0 of seed 0, for a short and a long row. Every machine must draw these.
_KNOWN_STARTS = {9: [7, 4, 0, 6, 1, 2], 1025: [291, 158, 183, 140, 719, 331]}


def describe_build() -> str:
    return (
        f"batchops {batchops.__version__}, torch {torch.__version__}, back ends: cpu "
        f"({ISA}, {torch.get_num_threads()} threads)"
    )


def report_verdict(claim: str, holds: bool) -> bool:
    print(f"  {'ok' if holds else 'FAILED'}: {claim}", flush=True)
    return holds


def check() -> bool:
    """Print the build and test every op."""
    torch.manual_seed(0)
    print(describe_build())
    verdicts = [
        report_verdict(name, torch.equal(got, expected)) for name, got, expected in _permutations()
    ]
    verdicts += [
        report_verdict(name, torch.allclose(got, expected, rtol=1e-4, atol=1e-5))
        for name, got, expected in _derivatives()
    ]
    return all(verdicts)


def _permutations() -> Iterator[tuple[str, Tensor, Tensor]]:
    for n, start in _KNOWN_STARTS.items():
        x, perm = torch.randn(70, n), batchops.randperm_batched(70, n, seed=0)
        gathered, restored = x.gather(1, perm), {"weight": x.clone()}
        batchops.shuffle_weights_(restored, linear="unit", seed=0)
        moved = (restored["weight"] != x).any(1, keepdim=True)
        batchops.shuffle_weights_(restored, linear="unit", seed=0, inverse=True)
        for name, got, expected in [
            ("randperm_batched", perm[0, : len(start)], torch.tensor(start)),
            ("invert_permutation", batchops.invert_permutation(perm), perm.argsort()),
            ("shuffle", batchops.shuffle(x, 1, per=0, seed=0), gathered),
            ("shuffle_", batchops.shuffle_(x.clone(), 1, per=0, seed=0), gathered),
            ("apply_permutation", batchops.apply_permutation(x, perm, 1), gathered),
            ("permute_copy_", batchops.permute_copy_(x.clone(), x, perm[0], 1), x[:, perm[0]]),
            ("shuffle_weights_", restored["weight"] * moved, x),
        ]:
            yield f"{name}, rows of {n}", got, expected


def _derivatives() -> Iterator[tuple[str, Tensor, Tensor]]:
    net = nn.Sequential(nn.Linear(3, 20), nn.Tanh(), nn.Linear(20, 20), nn.SiLU(), nn.Linear(20, 3))
    x, weight = torch.randn(70, 3), net.get_parameter("0.weight")
    jacobian = torch.vmap(torch.func.jacrev(net))(x)
    hessian = torch.vmap(torch.func.jacrev(torch.func.jacrev(net)))(x)
    diagonal = hessian.diagonal(dim1=2, dim2=3)
    for function, expected in [
        (batchops.jacobian, jacobian),
        (batchops.divergence, jacobian.diagonal(dim1=1, dim2=2).sum(1)),
        (batchops.hessian, hessian),
        (batchops.hessian_diagonal, diagonal),
        (batchops.laplacian, diagonal.sum(2)),
    ]:
        got = function(net, x)
        yield function.__name__, got, expected
        gradients = [
            torch.autograd.grad(each.square().sum(), weight, retain_graph=True)[0]
            for each in (got, expected)
        ]
        yield f"backward through {function.__name__}", gradients[0], gradients[1]
    by_weight = torch.func.jacrev(lambda w: torch.func.functional_call(net, {"0.weight": w}, x))(
        weight
    )
    yield "parameter_jacobian", batchops.parameter_jacobian(net, x)["0.weight"], by_weight
