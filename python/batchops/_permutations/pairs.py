"""The lists that permute_copy_ takes, as one pair of tensors after another."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from batchops._permutations.memory import first_of_each_tie, place_of

Loops = list[tuple[int, int, int]]  # each is a size, and its step in the target and in the source
Move = tuple[Loops, Loops, Loops]  # along dim, along per and along the rest


class Pair(NamedTuple):
    target: Tensor
    source: Tensor
    dim: list[int]
    per: list[int]


def split_pairs(
    dst: list[Tensor], src: list[Tensor], dim: list[int], per: list[int], dim_counts: Sequence[int]
) -> list[Pair]:
    """From the op's arguments, which hold the dims of one tensor after another."""
    counts = dim_counts or [len(dim) // len(dst)] * len(dst)
    if not len(dst) == len(src) == len(counts):
        raise ValueError(f"dst has {len(dst)} tensors, src {len(src)} and dim_counts {len(counts)}")
    if min(counts) < 0 or sum(counts) != len(dim) or len(per) % len(dst):
        raise ValueError(f"dim {dim} or per {per} does not divide among {len(dst)} tensors")
    dims, pers = iter(dim), iter(per)
    return [
        Pair(target, source, list(islice(dims, count)), list(islice(pers, len(per) // len(dst))))
        for target, source, count in zip(dst, src, counts, strict=True)
    ]


def join_pairs(
    pairs: list[Pair],
) -> tuple[list[Tensor], list[Tensor], list[int], list[int], list[int]]:
    return (
        [pair.target for pair in pairs],
        [pair.source for pair in pairs],
        [each for pair in pairs for each in pair.dim],
        [each for pair in pairs for each in pair.per],
        [len(pair.dim) for pair in pairs],
    )


def resolve_ties(pairs: list[Pair]) -> tuple[list[Pair], dict[int, int]]:
    """Rewrites the pairs so that a tied tensor gets each of its dims. Also returns the positions of
    those that only repeat an earlier one, each with the position of that one."""
    firsts = first_of_each_tie([tensor for pair in pairs for tensor in pair[:2]])
    listed, writes = Counter(firsts[::2]), Counter[int]()
    # For each memory written so far: what it was copied from, and the moves made since.
    history: dict[int, tuple[object, list[tuple[Move, int]]]] = {}
    resolved, repeats = list(pairs), {}
    for position, (written, read) in enumerate(zip(firsts[::2], firsts[1::2], strict=True)):
        # A source that has been overwritten since is another source.
        origin = None if read == written else (read, writes[read])
        if written not in history or history[written][0] != origin:
            history[written] = origin, []
        pair, moves = pairs[position], history[written][1]
        if listed[written] > 1 and _has_dims(pair):
            move = _move_of(pair)
            if same := [earlier for made, earlier in moves if made == move]:
                repeats[position] = same[0]
                continue
            if moves and origin and pair.target.shape == pair.source.shape:
                resolved[position] = pair._replace(source=pair.target)  # which holds those moves
            moves.append((move, position))
        writes[written] += 1
    return resolved, repeats


def without_repeats(pairs: list[Pair], repeats: Collection[int]) -> list[Pair]:
    """A repeat becomes a pair of empty tensors, so that an error still names the right position."""
    kept = list(pairs)
    for position in repeats:
        pair = pairs[position]
        target, source = (each.new_empty((*each.shape, 0)) for each in pair[:2])
        kept[position] = Pair(target, source, *_wrapped_dims(pair))
    return kept


def reads_earlier_write(pairs: list[Pair]) -> bool:
    """For traced tensors, whose place is their storage."""
    written = set()
    for pair in pairs:
        if place_of(pair.source) in written:
            return True
        written.add(place_of(pair.target))
    return False


def _has_dims(pair: Pair) -> bool:
    """Whether the dims exist in both tensors. If not, the op will say so or merge some."""
    rank = pair.source.ndim
    return pair.target.ndim == rank and all(-rank <= each < rank for each in pair.dim + pair.per)


def _wrapped_dims(pair: Pair) -> tuple[list[int], list[int]]:
    rank = pair.source.ndim
    return [each % rank for each in pair.dim], [each % rank for each in pair.per]


def _move_of(pair: Pair) -> Move:
    dim, per = _wrapped_dims(pair)
    others = [each for each in range(pair.source.ndim) if each not in dim + per]
    others.sort(key=pair.target.stride().__getitem__, reverse=True)
    return _loops(pair, dim), _loops(pair, per), _loops(pair, others)


def _loops(pair: Pair, dims: Iterable[int]) -> Loops:
    """The walk along `dims`, in a form that every reshaped or transposed view agrees on."""
    loops: Loops = []
    for dim in dims:
        size, to, of = pair.source.shape[dim], pair.target.stride(dim), pair.source.stride(dim)
        if loops and loops[-1][1:] == (size * to, size * of):
            size *= loops.pop()[0]
        if size != 1:
            loops.append((size, to, of))
    return loops
