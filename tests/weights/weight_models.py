"""Small models, and what each mode must do to them."""

import copy

import torch
from torch import nn

from batchops import shuffle
from permutations import stream_reference as reference

MODES = ["unit", "transposed_unit", "tensor", "rows", "columns"]


def make_net():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 6, 1),
        nn.Conv1d(6, 5, 7),
        nn.Linear(40, 50),
    )


def equal_states(a, b):
    return all(torch.equal(value, b[name]) for name, value in a.items())


def expected_shuffle(weight, name, mode, seed):
    dims = list(range(weight.ndim))
    dim, per = {
        "kernel": (dims[2:], dims[:2]),
        "unit": (dims[1:], dims[:1]),
        "transposed_unit": (dims[:1] + dims[2:], dims[1:2]),
        "tensor": (dims, []),
        "rows": (0, []),
        "columns": (1, []),
    }[mode]
    return shuffle(weight, dim, per=per, seed=reference.named_seed(seed, name))


def make_tied_net(tie=lambda weight: weight):
    """As in GPT-2, the first name of the tie is not the least."""
    net = nn.ModuleDict({"tokens": nn.Embedding(12, 8), "body": nn.Linear(8, 8)})
    net["head"] = nn.Linear(8, 12, bias=False)
    net.head.weight = tie(net.tokens.weight)
    return net


def snapshot(model):
    state = model.state_dict() if isinstance(model, nn.Module) else model
    return {name: copy.deepcopy(value) for name, value in state.items()}
