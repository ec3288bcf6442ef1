import random

import pytest
import torch

from batchops._gpu import BACK_ENDS
from emulator import emulate

REAL_GPUS = {
    "cuda": lambda: "cuda" in BACK_ENDS and torch.cuda.is_available(),
    "mps": torch.backends.mps.is_available,
}
CPU_THREADS = (1, 2, 5)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", choices=REAL_GPUS, help="fail, rather than skip, if this GPU is missing"
    )


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def rng():
    return random.Random(0)


def _marked(name):
    return pytest.param(name, marks=getattr(pytest.mark, name))


@pytest.fixture(
    params=[
        *(pytest.param(f"cpu{threads}", marks=pytest.mark.kernels) for threads in CPU_THREADS),
        *map(_marked, ["emulated_cuda", "emulated_metal", *REAL_GPUS]),
    ]
)
def back_end(request):
    """Runs the test on each back end, by making it the default device or by emulating it."""
    name = request.param
    if name.startswith("cpu"):
        before = torch.get_num_threads()
        torch.set_num_threads(int(name[3:]))
        yield "cpu"
        torch.set_num_threads(before)
    elif name.startswith("emulated"):
        with emulate(name.removeprefix("emulated_")):
            yield name
    else:
        with torch.device(require_gpu(request, name)):
            yield name


def require_gpu(request, name):
    if not REAL_GPUS[name]():
        missing = pytest.fail if request.config.getoption("require_gpu") == name else pytest.skip
        missing(f"no {name} device, or no kernels built for it")
    return name


@pytest.fixture
def cuda(request):
    return torch.device(require_gpu(request, "cuda"))
