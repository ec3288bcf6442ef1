"""Describes the build, and compares every op on each device with plain torch on the CPU."""

import copy
import itertools
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import batchops
from batchops._gpu import BACK_ENDS, CUDA_REBUILD_ADVICE
from batchops._native import ISA

Comparisons = Iterator[tuple[str, Tensor, Tensor]]  # what is tested, our result, the reference

# Row 0 of seed 0, for a short and a long row. Every machine must draw these.
_KNOWN_STARTS = {9: [7, 4, 0, 6, 1, 2], 1025: [291, 158, 183, 140, 719, 331]}
_KNOWN_MASKING = [0, 103, 3209, 3, 4, 103]


def describe_build() -> str:
    return (
        f"batchops {batchops.__version__}, torch {torch.__version__}, {ISA} kernels on "
        f"{torch.get_num_threads()} threads, back ends: {', '.join(BACK_ENDS)}"
    )


def report_verdict(claim: str, holds: bool) -> bool:
    print(f"  {'ok' if holds else 'FAILED'}: {claim}", flush=True)
    return holds


def check() -> bool:
    """Print the build and test every op on each device present."""
    torch.manual_seed(0)
    print(describe_build())
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if gpus and "cuda" not in BACK_ENDS:
        print(f"Not testing CUDA. {CUDA_REBUILD_ADVICE}.")
        gpus = []
    gpus += ["mps"] * torch.backends.mps.is_available()
    failed = [device for device in ["cpu", *gpus] if not _check_device(device)]
    return not failed


def _check_device(device: str) -> bool:
    print(f"\n{device}")
    verdicts = []
    try:
        with warnings.catch_warnings():
            # A Metal op that falls back gives right answers, but is a failure here.
            warnings.filterwarnings("error", "batchops will run")
            for name, got, expected in itertools.chain(_permutations(device), _tokens(device)):
                verdicts.append(report_verdict(name, torch.equal(got.cpu(), expected)))
            for name, got, expected in _derivatives(device):
                verdicts.append(
                    report_verdict(name, torch.allclose(got.cpu(), expected, 1e-4, 1e-5))
                )
    except (RuntimeError, UserWarning) as error:
        return report_verdict(str(error), False)
    return all(verdicts)


def _permutations(device: str) -> Comparisons:
    for n, start in _KNOWN_STARTS.items():
        values, rows = torch.randn(70, n), batchops.randperm_batched(70, n, seed=0)
        x, perm = values.to(device), batchops.randperm_batched(70, n, seed=0, device=device)
        gathered, weights = values.gather(1, rows), [x.clone(), values.clone()]
        for weight in weights:
            batchops.shuffle_weights_({"weight": weight}, linear="unit", seed=0)
        for name, got, expected in [
            ("the stream", perm[0, : len(start)], torch.tensor(start)),
            ("randperm_batched", perm, rows),
            ("invert_permutation", batchops.invert_permutation(perm), rows.argsort()),
            ("shuffle", batchops.shuffle(x, 1, per=0, seed=0), gathered),
            ("shuffle_", batchops.shuffle_(x.clone(), 1, per=0, seed=0), gathered),
            ("apply_permutation", batchops.apply_permutation(x, perm, 1), gathered),
            ("permute_copy_", batchops.permute_copy_(x.clone(), x, perm[0], 1), values[:, rows[0]]),
            ("shuffle_weights_", weights[0].clone(), weights[1]),
            ("undoing shuffle_weights_", _restored(weights[0]), values),
        ]:
            yield f"{name}, rows of {n}", got, expected


def _restored(weight: Tensor) -> Tensor:
    batchops.shuffle_weights_({"weight": weight}, linear="unit", seed=0, inverse=True)
    return weight


def _tokens(device: str) -> Comparisons:
    rows = [torch.randint(1, 99, (length,)) for length in (300, 1, 77)]
    ids, joined = nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.cat(rows)
    padded, mask = batchops.pad_batch([row.tolist() for row in rows], device=device)
    yield "pad_batch", padded, ids
    yield "the mask of pad_batch", mask, ids != 0
    blocks, _ = batchops.pack_sequences([row.to(device) for row in rows], 9)
    yield "pack_sequences", blocks, joined.view(-1, 9)

    def masked(ids: Tensor, protected: list[int]) -> Tensor:
        results = batchops.mask_tokens(
            ids, mask_id=103, vocab_size=30522, probability=0.75, protected=protected, seed=0
        )
        return torch.stack(results)

    known = masked(torch.arange(6, device=device), [])[0]
    yield "the masking stream", known, torch.tensor(_KNOWN_MASKING)
    yield "mask_tokens", masked(padded, [0]), masked(ids, [0])


def _derivatives(device: str) -> Comparisons:
    net = nn.Sequential(nn.Linear(3, 20), nn.Tanh(), nn.Linear(20, 20), nn.SiLU(), nn.Linear(20, 3))
    ours, x = copy.deepcopy(net).to(device), torch.randn(70, 3)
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
        got = function(ours, x.to(device))
        yield function.__name__, got, expected
        yield (
            f"backward through {function.__name__}",
            _gradient(got, ours),
            _gradient(expected, net),
        )
    by_weight = torch.func.jacrev(lambda w: torch.func.functional_call(net, {"0.weight": w}, x))
    got = batchops.parameter_jacobian(ours, x.to(device))["0.weight"]
    yield "parameter_jacobian", got, by_weight(net.get_parameter("0.weight"))


def _gradient(result: Tensor, net: nn.Module) -> Tensor:
    weight = net.get_parameter("0.weight")
    return torch.autograd.grad(result.square().sum(), weight, retain_graph=True)[0]
