#!/usr/bin/env bash
# Runs the CPU kernel tests under AddressSanitizer and UndefinedBehaviorSanitizer. The build is a
# copy under build/, so the ordinary one stays as it is. Needs GCC on Linux.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p build/sanitized
find build/sanitized -mindepth 1 -maxdepth 1 ! -name build -exec rm -r {} +  # keeps the objects
git ls-files -z | xargs -0 cp --parents --preserve=timestamps -t build/sanitized
cd build/sanitized

sanitizers="-fsanitize=address,undefined -fno-sanitize-recover=all"
CFLAGS=$sanitizers CXXFLAGS=$sanitizers LDFLAGS=$sanitizers python setup.py --quiet build_ext --inplace

# Python and torch free little at exit, so leaks are left to tests/test_leaks.py.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONPATH=python
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  python -m pytest --capture=sys -m "kernels and not slow" "$@"
