"""Runs check.sh with a stand-in for Python, then asks pytest what each recorded command selects."""

import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchops._metal.trials import TRIALS
from batchops._native import SUPPORTED_ISAS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")

ROOT = Path(__file__).parents[2]
STAGES = ["card", "build", "check", "tests", "memcheck", "racecheck", "synccheck"]
STAGES += ["permutations", "derivatives"]

PYTHON = r"""#!/usr/bin/env bash
case "$*" in
  -c*) stage=card; echo "9.0 /toolkit" >"$3" ;;
  setup.py*) stage=build; mkdir "${!#}/batchops"; touch "${!#}/batchops/${LIBRARY:-_cuda13}.so" ;;
  "-m batchops check") stage=check ;;
  *bench/test_permutations.py*) stage=permutations ;;
  *bench/test_derivatives.py*) stage=derivatives ;;
  *) stage=${TOOL:-tests} ;;
esac
printf '%s\0' $stage "$BATCHOPS_BUILD_ISA" "$BATCHOPS_ISA" "${PYTHONPATH%%:*}" "$@" >>"$LOG"
printf '\1' >>"$LOG"
if [[ $HANG == *$stage* ]]; then trap '' INT; exec sleep 60; fi
[[ $SLOW != $stage ]] || sleep 1.5
[[ $FAIL != $stage ]]
"""
SANITIZER = """#!/usr/bin/env bash
TOOL=$2 exec "${@:7}"
"""


def run_script(folder, **environment):
    for name, text in [("python", PYTHON), ("compute-sanitizer", SANITIZER)]:
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    (log := folder / "log").touch()
    environment |= {"PYTHON": "python", "PATH": f"{folder}:{os.environ['PATH']}", "LOG": log}
    run = subprocess.run(
        ["bash", ROOT / "tests/gpu/check.sh"], env=environment, capture_output=True, text=True
    )
    run.failed = [line[8:] for line in run.stdout.splitlines() if line.startswith("FAILED: ")]
    run.stages = {}
    for record in log.read_text().split("\0\1")[:-1]:
        stage, built, loaded, path, *arguments = record.split("\0")
        run.stages[stage] = SimpleNamespace(built=built, loaded=loaded, path=path, args=arguments)
    return run


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    run = run_script(tmp_path_factory.mktemp("check"), BATCHOPS_ISA="avx512")
    assert run.returncode == 0 and list(run.stages) == STAGES, run.stdout + run.stderr
    return run.stages


def selected(stage):
    command = [sys.executable, *stage.args, "--collect-only"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    return [line for line in run.stdout.splitlines() if ".py::" in line]


def races(stage):
    found = defaultdict(set)
    for test in selected(stage):
        work, _, contender = test.partition("[")[2].removesuffix("]").rpartition("-")
        found[work].add(contender)
    return found


def test_every_stage_loads_the_one_library_that_was_built(stages):
    build = stages["build"]
    folder = Path(build.args[-1])
    assert build.built == SUPPORTED_ISAS[0] and not folder.exists()
    for name in STAGES[2:]:
        assert (stages[name].loaded, stages[name].path) == (build.built, str(folder))


def test_the_tests_are_those_for_a_real_card(stages):
    assert "--require-gpu=cuda" in stages["tests"].args
    tests = selected(stages["tests"])
    assert {test.split("/")[1] for test in tests} >= {"derivatives", "permutations", "tokens"}
    assert "tests/gpu/test_launches.py::test_permutations[cuda]" in tests
    assert "tests/gpu/test_cuda.py::test_a_replayed_graph_draws_afresh" in tests
    others = ("emulated_", "[cpu", "[mps")
    assert [test for test in tests if any(other in test for other in others)] == []


def test_each_sanitizer_watches_every_op(stages):
    assert stages["memcheck"].args == stages["racecheck"].args == stages["synccheck"].args
    assert [test.partition("[")[2][:-1] for test in selected(stages["memcheck"])] == list(TRIALS)


def test_each_permutation_target_races_batchops_against_stock_torch(stages):
    pytest.importorskip("pytest_benchmark")
    found = [(work.split()[0], names) for work, names in races(stages["permutations"]).items()]
    assert found == [
        *[("randperm_batched", {"batchops", "sort of rand()"})] * 4,
        *[("randperm_batched", {"batchops", "sort of rand()", "torch.randperm"})] * 3,
        *[("shuffle_", {"batchops", "gather"})] * 3,
        ("shuffle_weights_", {"batchops", "gather"}),
        *[("permute_copy_", {"batchops", "plain copy_"})] * 4,
    ]


def test_each_derivative_target_races_batchops_against_its_peers(stages):
    pytest.importorskip("pytest_benchmark")
    ours = {"batchops", "batchops via torch.ops"}
    rules = {"chain rule", "jax chain rule", "chain rule in CUDA graphs"}
    first = {"jax jacfwd", "jax jacrev", "torch.func jacfwd", "torch.func jacrev"}
    second = {"jax", "jax nested jvp", "torch.func"}
    assert races(stages["derivatives"]) == {
        "jacobian 1-20x2-400 at 100": ours | first | rules,
        "jacobian 2-20x4-1 at 10000": ours | first | rules,
        "jacobian 3-64x3-3 at 4096": ours | first | rules,
        "jacobian 3-64x2-3 at 1024 LayerNorm": ours | first,
        "laplacian 2-20x3-1 at 2540 and backward": ours | second | rules,
        "laplacian 2-50x4-1 at 2601 and backward": ours | second | rules,
    }


def test_hung_stages_leave_time_for_the_rest(tmp_path):
    start = time.monotonic()
    run = run_script(tmp_path, GPU_CHECK_SECONDS="8", HANG="tests derivatives")
    assert 7.5 < time.monotonic() - start < 10
    assert run.returncode == 1 and list(run.stages) == STAGES
    hung = ["tests and launch counts", "derivative targets"]
    assert run.failed == [f"{name} (out of time, or killed)" for name in hung]


def test_a_stage_may_use_what_earlier_ones_left(tmp_path):
    assert run_script(tmp_path, GPU_CHECK_SECONDS="10", SLOW="memcheck").returncode == 0


@pytest.mark.parametrize(
    ("fault", "failed", "last"),
    [
        ({"FAIL": "card"}, "finding the card", "card"),
        ({"FAIL": "build"}, "build", "build"),
        ({"LIBRARY": "_C"}, "build (no CUDA library)", "build"),
        ({"FAIL": "check"}, "check", "derivatives"),
        ({"FAIL": "racecheck"}, "compute-sanitizer racecheck", "derivatives"),
    ],
)
def test_only_a_missing_card_or_build_stops_the_rest(tmp_path, fault, failed, last):
    run = run_script(tmp_path, **fault)
    assert (run.returncode, run.failed, list(run.stages)[-1]) == (1, [failed], last)


@pytest.mark.parametrize("seconds", ["0", "9m"])
def test_a_bad_deadline_is_refused(tmp_path, seconds):
    run = run_script(tmp_path, GPU_CHECK_SECONDS=seconds)
    assert run.returncode == 2 and "GPU_CHECK_SECONDS must be" in run.stderr and not run.stages
