"""What `import batchops` adds to torch's own import, with bytecode cached as an install has it.

The target is 50 ms.
"""

import os
import statistics
import subprocess
import sys

PROGRAM = """
import time, torch
start = time.perf_counter()
import batchops
print(time.perf_counter() - start)
"""


def test_import(tmp_path, capsys):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(tmp_path)}
    _, *seconds = (
        float(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment))
        for _ in range(6)
    )
    with capsys.disabled():
        print(f"\nimport batchops adds {1e3 * statistics.median(seconds):.1f} ms to import torch")
