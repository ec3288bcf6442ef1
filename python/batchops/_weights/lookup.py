"""Finds the tensors of a recorded shuffle in a model that may be wrapped, copied or reloaded."""

from collections.abc import Iterable
from itertools import product

from batchops._permutations.memory import first_of_each_tie, overlapping_pairs
from batchops._weights.jobs import Job
from batchops._weights.state import Model, State, read_state, readable_tensors, writable_tensors
from batchops._weights.ties import Weight, view_as_seeded

# What DataParallel, DistributedDataParallel, torch.compile, checkpoint_wrapper and FSDP put into a
# name. Any other prefix could as well be another part of the model, so it is not guessed at.
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def find_weights(
    model: Model, weights: list[Weight], skipped: list[str], overlaps: list[tuple[str, str]]
) -> list[Job]:
    """One job for each distinct memory that a weight's names now have."""
    state = read_state(model)
    owners = {name: weight for weight in weights for name in weight.layouts}
    present = _by_plain_name(state)
    found: dict[str, list[str]] = {}  # from a recorded name to the model's names for it
    needed = dict.fromkeys([*owners, *(name for pair in overlaps for name in pair)])
    for plain, recorded in _by_plain_name(needed | dict.fromkeys(skipped)).items():
        if any(name in needed for name in recorded):
            found |= _match(recorded, present.get(plain, []))

    for one, other in overlaps:
        _require_overlap(state, found.get(one, []), found.get(other, []))

    matches = []
    for weight in weights:
        names = sorted(weight.layouts, key=lambda name: name != weight.name)
        own = [(name, now) for name in names for now in found.get(name, [])]
        if not own:
            raise ValueError(
                f"{' or '.join(names)} was shuffled, but is missing from this model, whose first "
                f"names are {list(state)[:3]}; pass the model or the part of it that was shuffled"
            )
        matches += own
    tensors = writable_tensors(model, state, [now for _, now in matches])
    firsts = first_of_each_tie([tensors[now] for _, now in matches])

    jobs = []
    memory_of: dict[str, int] = {}
    for position, ((name, now), first) in enumerate(zip(matches, firsts, strict=True)):
        weight, tensor = owners[name], tensors[now]
        shape, _ = weight.layouts[name]
        if tuple(tensor.shape) != tuple(shape):
            raise ValueError(
                f"{now} has shape {list(tensor.shape)}, but had {list(shape)} when it was shuffled"
            )
        if memory_of.setdefault(name, first) != first:
            raise ValueError(f"{name} is ambiguous: it could be any of {found[name]}")
        if owners[matches[first][0]].name != weight.name:
            raise ValueError(
                f"{now} is ambiguous: it is tied to {matches[first][1]}, but the two were shuffled "
                "apart"
            )
        if first == position:
            jobs.append(Job(weight.name, weight.mode, view_as_seeded(tensor, name, weight)))
    return jobs


def _require_overlap(state: State, these: list[str], those: list[str]) -> None:
    """Once they are apart, each of the two lacks entries that the shuffle moved into the other."""
    for one, other in product(these, those):
        if not overlapping_pairs(
            list(readable_tensors({n: state[n] for n in (one, other)}).values())
        ):
            raise ValueError(
                f"{one} and {other} shared part of their memory when they were shuffled, but no "
                "longer do; load them into a model in which they do, and restore that"
            )


def _by_plain_name(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        *path, last = name.split(".")
        plain = ".".join([*(part for part in path if part not in _WRAPPERS), last])
        groups.setdefault(plain, []).append(name)
    return groups


def _match(recorded: list[str], present: list[str]) -> dict[str, list[str]]:
    """Pairs up names that differ only in wrappers."""
    if len(recorded) == 1 or not present:
        return {recorded[0]: present}
    # The model has a layer of its own that is named like a wrapper, so only a prefix may differ.
    before, now = _without_shared_wrappers(recorded), _without_shared_wrappers(present)
    if set(before) != set(now):
        raise ValueError(f"{recorded} are ambiguous: the model has {present} for them")
    return {name: [now[short]] for short, name in before.items()}


def _without_shared_wrappers(names: list[str]) -> dict[str, str]:
    shortened = {name: name for name in names}
    while True:
        heads = {short.partition(".")[0] if "." in short else "" for short in shortened}
        if len(heads) > 1 or heads.pop() not in _WRAPPERS:
            return shortened
        shortened = {short.partition(".")[2]: name for short, name in shortened.items()}
