#!/usr/bin/env bash
# Everything that needs a CUDA card, with the active Python and no network. Each stage has a time
# limit, and they add up to under eight minutes. Once the build works, a stage that fails does not
# stop the others.
set -uo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH}
export XLA_PYTHON_CLIENT_PREALLOCATE=false

TORCH_CUDA_ARCH_LIST=$("$python" -c \
  'import torch; print("%d.%d" % torch.cuda.get_device_capability())') || exit 1
export TORCH_CUDA_ARCH_LIST
toolkit=$("$python" -c 'from torch.utils.cpp_extension import CUDA_HOME; print(CUDA_HOME)')
PATH=$PATH:$toolkit/bin

failed=()
stage() {
  echo "== $1"
  timeout --signal INT --kill-after 3 "$2" "${@:3}" || failed+=("$1")
}

stage build 100 "$python" setup.py --quiet build_ext --inplace
stage check 20 "$python" -m batchops check
((${#failed[@]} == 0)) || exit 1
stage "tests and launch counts" 100 "$python" -m pytest -q -m "cuda and not slow" --require-gpu cuda
# Without torch's caching allocator, each tensor has bounds of its own.
for tool in memcheck racecheck synccheck; do
  stage "compute-sanitizer $tool" 30 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer \
    --tool $tool --error-exitcode 1 --kernel-name kns=batchops "$python" -m pytest -q \
    tests/gpu/test_cuda.py -k small_cases --require-gpu cuda
done
bench=("$python" -m pytest -q --device cuda --seconds 0.05)
stage "permutation targets" 55 "${bench[@]}" bench/test_permutations.py \
  -k "gpu_targets and not compiled and not JAX and not ops"
stage "derivative targets" 90 "${bench[@]}" bench/test_derivatives.py -m usual \
  -k "(jacobian or laplacian) and not (parameter or 256 or float64 or 12-64 or loop or compiled)"

if ((${#failed[@]})); then
  printf 'FAILED: %s\n' "${failed[@]}"
  exit 1
fi
