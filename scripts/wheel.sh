#!/bin/sh
# Builds dist/ntx-*-manylinux*.whl for one Python: every supported card, and liburing inside. Arguments go to pip.
# The build folder is kept, so that for another Python only the bindings are compiled again.
set -eu
python=${PYTHON:-python3}
cuda=${NTX_CUDA:-ON}
work=$(realpath -m "${WHEEL_BUILD_DIR:-build/wheel}")
export PIP_DISABLE_PIP_VERSION_CHECK=1

rm -rf "$work/plain"
"$python" -m venv --clear "$work/tools"
PATH=$work/tools/bin:$PATH
pip install -q "pip>=23.1" auditwheel patchelf

# pip would fetch the compiler into a new folder each time, and every kernel would count as changed.
wanted=$(python cmake/cuda_compiler.py --requirements --mode="$cuda" --architecture=all)
if [ -n "$wanted" ]; then
    fetched=$work/compiler-$(echo "$wanted" | cksum | cut -d ' ' -f 1)
    [ -d "$fetched/nvidia" ] || pip install -q --target "$fetched" "$wanted"
    export CUDA_HOME="$fetched/nvidia/cu13"
fi

echo "Building the wheel. The first time, this takes about half an hour, divided by the cores." >&2
pip wheel -q --no-deps -w "$work/plain" -C build-dir="$work/cmake" -C cmake.define.NTX_CUDA="$cuda" \
    -C cmake.define.NTX_CUDA_ARCH=all -C cmake.define.NTX_REQUIRE_IO_URING=ON "$@" .
auditwheel repair -w "${DIST:-dist}" "$work"/plain/ntx-*.whl
