#!/usr/bin/env bash
# Everything that needs a CUDA card, with the active Python and no network, in GPU_CHECK_SECONDS at
# most. Once the build works, a stage that fails or hangs does not stop the others.
set -uo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
seconds=${GPU_CHECK_SECONDS:-540}
if [[ ! $seconds =~ ^[1-9][0-9]*$ ]]; then
  echo "GPU_CHECK_SECONDS must be a positive whole number, not '$seconds'." >&2
  exit 2
fi

now() { date +%s%3N; }
in_seconds() { printf '%d.%03d' $(($1 / 1000)) $(($1 % 1000)); }
deadline=$(($(now) + seconds * 1000))
percent=$((seconds * 10))
reserved=60 # percent of the time, the sum of the shares of the stages that have not started

# Runs a command in what is not reserved. It is interrupted first, so that pytest can still report.
in_time() {
  local limit=$((deadline - $(now) - (reserved + 1) * percent))
  ((limit > 0)) || return 124
  timeout --signal INT --kill-after "$(in_seconds $percent)" "$(in_seconds $limit)" "$@"
}

# stage NAME SHARE COMMAND... has its share of the time, and whatever earlier stages left over.
failed=()
stage() {
  local start=$(now)
  reserved=$((reserved - $2))
  echo "== $1"
  in_time "${@:3}"
  case $? in
    0) ;;
    124 | 137) failed+=("$1 (out of time, or killed)") ;;
    *) failed+=("$1") ;;
  esac
  echo "-- $1 took $(in_seconds $(($(now) - start))) s"
}

stop_if_failed() {
  ((${#failed[@]})) || return 0
  printf 'FAILED: %s\n' "${failed[@]}"
  exit 1
}

# A new folder holds no stale library, and leaves the checkout's own build as it is.
built=$(mktemp -d) || exit 1
trap 'rm -rf "$built"' EXIT

stage "finding the card" 0 "$python" -c '
import sys, torch
from torch.utils.cpp_extension import CUDA_HOME
with open(sys.argv[1], "w") as card:
    print("%d.%d" % torch.cuda.get_device_capability(), CUDA_HOME, file=card)' "$built/card"
stop_if_failed
read -r TORCH_CUDA_ARCH_LIST toolkit <"$built/card"
[[ $(uname -m) == aarch64 ]] && BATCHOPS_ISA=neon || BATCHOPS_ISA=baseline
export TORCH_CUDA_ARCH_LIST BATCHOPS_ISA PATH=$PATH:$toolkit/bin
export PYTHONPATH=$built${PYTHONPATH:+:$PYTHONPATH}
export XLA_PYTHON_CLIENT_PREALLOCATE=false

stage build 0 env BATCHOPS_BUILD_ISA=$BATCHOPS_ISA "$python" setup.py --quiet build \
  --build-lib "$built"
stop_if_failed
# setup.py carries on without CUDA, which is no use here.
compgen -G "$built/batchops/_cuda*.so" >/dev/null || failed+=("build (no CUDA library)")
stop_if_failed

stage check 4 "$python" -m batchops check

tests=("$python" -m pytest -q --require-gpu=cuda)
stage "tests and launch counts" 17 "${tests[@]}" tests -m "cuda and not slow" \
  --continue-on-collection-errors
# Without torch's caching allocator, each tensor has bounds of its own.
for tool in memcheck racecheck synccheck; do
  stage "compute-sanitizer $tool" 5 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer \
    --tool $tool --error-exitcode 1 --kernel-name kns=batchops "${tests[@]}" \
    tests/gpu/test_cuda.py::test_small_cases_of_every_kernel_equal_the_cpu
done

# Contenders that are slow to compile or to run are left out, but for the one in CUDA graphs.
bench=("$python" -m pytest -q --device=cuda --seconds=0.05 --without="batchops compiled")
stage "permutation targets" 9 "${bench[@]}" bench/test_permutations.py::test_gpu_targets \
  --without="batchops via torch.ops" --without="compiled sort of rand()" --without=JAX
stage "derivative targets" 15 "${bench[@]}" bench/test_derivatives.py -m gpu_target \
  --without="chain rule compiled" --without="naive loop"

stop_if_failed
