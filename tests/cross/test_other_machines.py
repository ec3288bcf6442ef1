"""The CPU kernels on aarch64 under qemu, built by GCC and by Clang, the compiler of a Mac."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import batchops
from batchops._derivatives.encoding import encode
from batchops._derivatives.program import Activation, Function, Input, Linear, Request
from permutations.stream_reference import summary

pytestmark = pytest.mark.cross

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
CLANG = os.environ.get("CLANG", "clang++")
FLAGS = ["-std=c++20", "-O2", "-Wall", "-Wextra", "-Werror", "-ffp-contract=fast", f"-I{CSRC}"]
COMPILERS = {"gcc": ["aarch64-linux-gnu-g++"], "clang": [CLANG, "--target=aarch64-linux-gnu"]}


def run_all(commands):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(subprocess.check_call, commands))


@pytest.fixture(scope="module", params=COMPILERS)
def ask(request, tmp_path_factory):
    folder, compiler = tmp_path_factory.mktemp(request.param), COMPILERS[request.param]
    sources = [HERE / "probe.cpp", *(CSRC / "cpu").rglob("*.cpp"), *(CSRC / "plan").rglob("*.cpp")]
    objects = [folder / f"{number}.o" for number in range(len(sources))]
    run_all(
        [*compiler, *FLAGS, "-c", source, "-o", out]
        for source, out in zip(sources, objects, strict=True)
    )
    subprocess.check_call([*compiler, "-static", *objects, "-o", folder / "probe"])

    def ask(*words):
        line = " ".join(map(str, words))
        return subprocess.check_output(
            ["qemu-aarch64", folder / "probe"], input=line, text=True
        ).split()

    return ask


def test_known_answers(ask):
    for answer in json.loads((HERE.parent / "permutations/known_answers.json").read_text())["rows"]:
        key, k = (answer["seed"] + 2**63) % 2**64 - 2**63, answer["k"]
        for rows in (1, 19):
            entries = list(map(int, ask("draw", key, answer["row"], rows, answer["n"], k)))
            assert summary(entries[:k]).items() <= answer.items()


@pytest.mark.parametrize("shape", [(300, 9), (50, 1500), (2100, 70)])
def test_shuffles_equal_this_machines(ask, shape):
    x = torch.arange(shape[0] * shape[1]).view(shape)
    for dim, own in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        expected = batchops.shuffle(x, dim, per=[1 - dim] * own, seed=5)
        assert list(map(int, ask("shuffle", 5, *shape, dim, own))) == expected.flatten().tolist()


@pytest.mark.parametrize("samples", [1, 101])
def test_jacobian_equals_float64_autograd(ask, samples):
    net = nn.Sequential(nn.Linear(3, 21), nn.Tanh(), nn.Linear(21, 34), nn.GELU(), nn.Linear(34, 5))
    program = (
        Input(3, 0),
        Linear(21, 0, 0, 1),
        Activation(21, 1, Function.TANH),
        Linear(34, 2, 2, 3),
        Activation(34, 3, Function.GELU),
        Linear(5, 4, 4, 5),
    )
    text, x = (
        encode(program, Request(("jacobian",), (0, 1, 2), tuple(range(5)))),
        torch.randn(samples, 3),
    )
    parameters = [n for p in net.parameters() for n in (p.ndim, *p.shape, *p.flatten().tolist())]
    got = ask("differentiate", f"{text}|", samples, 3, 15, 6, *x.flatten().tolist(), *parameters)
    expected = torch.vmap(torch.func.jacrev(net.double()))(x.double())
    torch.testing.assert_close(
        torch.tensor(list(map(float, got))), expected.float().flatten(), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("machine", ["x86-64", "x86-64-v3", "x86-64-v4"])
def test_clang_accepts_the_x86_kernels(machine):
    sources = (CSRC / "cpu").rglob("*.cpp")
    run_all([CLANG, *FLAGS, f"-march={machine}", "-fsyntax-only", source] for source in sources)
