#!/bin/sh
# Runs the engine's CPU tests on a build with sanitizers: `address,undefined` or `thread`.
set -eu
sanitizers=$1
build=build/sanitize-${sanitizers%%,*}
site=$build/site

cmake -S . -B "$build" -G Ninja -DCMAKE_BUILD_TYPE=RelWithDebInfo -DNTX_CUDA=OFF -DNTX_SANITIZE="$sanitizers" \
    -DPython_EXECUTABLE="$(command -v python)" -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
cmake --build "$build"
mkdir -p "$site"
cp -r engine/ntx "$site"
cmake --install "$build" --prefix "$site"

case $sanitizers in
thread) runtime=libtsan.so ;;
*) runtime=libasan.so ;;
esac
# Python is not built with the runtime, and leaks by design. -S keeps an editable install's hook out of the way.
PYTHONPATH="$site:$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" \
    LD_PRELOAD="$(c++ -print-file-name=$runtime) $(c++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1 OPENBLAS_NUM_THREADS=1 \
    setarch -R python -S -m pytest -q -s -m "not gpu" -k "not emulated and not gpu_refuses and not transformers and not window" \
    tests/engine/test_kernels.py tests/engine/test_passes.py tests/engine/test_tiers.py tests/engine/test_mixtures.py
