"""What every benchmark is made of."""

import copy
import functools
import math
import random

import torch

# The contenders that are ours, one for each interface. Any other name is a peer.
EAGER, OP, COMPILED = "batchops", "batchops via torch.ops", "batchops compiled"
LOOP = "naive loop"  # a peer that the chart also shows by itself


class Workload:
    """One call of a public function, and the other ways to get its result.

    Making one must be cheap, so tensors belong in cached properties. They are made on a copy of
    the workload, which is dropped when the next is timed.
    """

    family = function = ""
    device_types = ("cpu",)
    device = torch.device("cpu")

    def contenders(self):
        """Calls that take no arguments, by name."""
        raise NotImplementedError

    def check(self, contender, result):
        """Raises if `result` is wrong."""

    def run_and_check(self, contender, call):
        self.check(contender, call())


class Growth(Workload):
    """batchops against itself on a workload of ten times the items, to show linear time."""

    family, function = "growth", "growth of"

    def __init__(self, usual, grown):
        self.usual, self.grown = usual, grown

    def __str__(self):
        return f"{self.usual.function} {self.usual}"

    def contenders(self):
        usual, grown = (copy.copy(work).contenders()[EAGER] for work in (self.usual, self.grown))
        return {EAGER: usual, "ten times the items": grown}


def lazily(build, *arguments):
    """The call that build(*arguments) returns, built when it is first made."""
    built = functools.cache(functools.partial(build, *arguments))
    return lambda: built()()


def interfaces(call, op):
    """Our contenders, from a call of the public function and a call of its op."""
    return {EAGER: call, OP: op, COMPILED: lazily(compiled, call)}


def describe(size, dtype, **flags):
    words = [size, str(dtype).removeprefix("torch."), *(name for name in flags if flags[name])]
    return " ".join(words)


def draw_key(device="cpu"):
    return torch.randint(2**63 - 1, (), device=device)


def compiled(function, **options):
    """`function` under torch.compile, with nothing left over from earlier workloads."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False, **options)


class Dice(random.Random):
    """For draw `number` of `count`. Their `scale`s spread evenly from 0 to 1, however few."""

    def __init__(self, seed, number, count):
        super().__init__(f"{seed} {number}")
        self.scale = (number + self.random()) / count


def draw_size(rng, smallest, largest, scale=None):
    """Even on a log scale. Half the draws are at or beside a power of two, where tiles end."""
    size = smallest * (largest / smallest) ** (rng.random() if scale is None else scale)
    if size > 8 and rng.random() < 0.5:
        size = 2 ** round(math.log2(size)) + rng.choice([-1, 0, 0, 1])
    return min(max(round(size), smallest), largest)
