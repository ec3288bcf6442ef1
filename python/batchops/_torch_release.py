"""The oldest torch that batchops works with. setup.py runs this file too, before the build."""

import re

OLDEST = (2, 11)


def too_old(version: str) -> str | None:
    """What is wrong with this torch, if anything. A build from source calls 2.11 "2.11.0a0+git"."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST:
        return None
    oldest = ".".join(map(str, OLDEST))
    return (
        f"batchops needs torch {oldest} or later, but found {version}. "
        f"Upgrade it with `pip install 'torch>={oldest}'`."
    )
