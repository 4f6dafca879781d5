#!/bin/sh
# Runs the CPU tests of the native code on a build with sanitizers: `address,undefined` or `thread`.
# Further arguments go to pytest, in place of the usual choice of tests. Those of misses always follow.
set -eu
sanitizers=$1
shift
build=$PWD/build/sanitize-${sanitizers%%,*}

# An environment of its own, so that the programs which the tests start load this build too.
python -m venv --without-pip "$build/venv"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
site=$("$build/venv/bin/python" -c "$packages")
python -c "$packages" >"$site/test-tools.pth"

cmake -S . -B "$build" -G Ninja -DCMAKE_BUILD_TYPE=RelWithDebInfo -DNTX_CUDA=OFF -DNTX_SANITIZE="$sanitizers" \
    -DPython_EXECUTABLE="$(command -v python)" -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
cmake --build "$build"
rm -rf "$site/ntx" "$site/ntx_setup"
cp -r engine/ntx ntx_setup "$site"
# CMake would take a fresh copy of a plain module for its own, and leave it there.
rm -f "$site"/ntx/*.so
cmake --install "$build" --prefix "$site" >/dev/null

# Under TSan, each answer of a real model takes minutes.
case $sanitizers in
thread) runtime=libtsan.so left_out="emulated or real_model or every_drafter or price_of_skipping or speed_is_compared_only" ;;
*) runtime=libasan.so left_out=emulated ;;
esac
# Python is not built with the runtime, and leaks by design. A report ends the process, so stderr is left to it.
# The threads of tokenizers are not built with it either, so their locks would go unseen.
run_tests() {
    LD_PRELOAD="$(c++ -print-file-name=$runtime) $(c++ -print-file-name=libstdc++.so)" \
        ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1 OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 \
        TOKENIZERS_PARALLELISM=false \
        setarch -R "$build/venv/bin/python" -m pytest --capture=sys -m "not gpu and not full" "$@"
}
if [ $# -gt 0 ]; then
    run_tests "$@"
else
    # The runtime's own memory would break the tests of budgets.
    run_tests -k "not ($left_out)" --ignore tests/engine/test_budgets.py \
        tests/engine tests/nvme tests/model/test_encode.py tests/cli/test_model_files.py
fi

# Only a GPU's passes reach the host's side of misses. The ordinary build's emulator stands in for one.
cp "$(python -c "$packages")/ntx/libntx_cuda_emulated.so" "$site/ntx"
# TSan slows the CPU's kernels and not the emulator, so there they cannot be counted on to be early.
case $sanitizers in
thread) set -- -k "not the_side_that_is_early" ;;
*) set -- ;;
esac
run_tests "$@" tests/engine/test_misses.py tests/engine/test_drive_misses.py
