"""Runs a script as several ranks of one job on this machine."""

import os
import subprocess
import sys


def run_on_ranks(count, script, *arguments):
    """Launches it with torchrun, over loopback only, and asserts that every rank succeeds."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    run = subprocess.run(
        [*torchrun, script, *map(str, arguments)],
        env={**os.environ, **loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr[-4000:]
