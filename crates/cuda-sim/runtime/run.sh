#!/usr/bin/env bash
# Runs a Python program with PyTorch's GPUs simulated:
#
#     PYTHON=python3 crates/cuda-sim/runtime/run.sh PROGRAM.py [ARGUMENT...]
#
# PYTHON has PyTorch for CUDA 13, from PyPI. CUDA_SIM_LIBRARY names the simulator, if it is not the debug
# build, and CUDA_SIM configures it.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
python=${PYTHON:-python3}
torch=$("$python" -c 'from importlib.util import find_spec; print(find_spec("torch").origin)')
packages=$(dirname "$(dirname "$torch")")

simulator=${CUDA_SIM_LIBRARY:-$here/../../../target/debug/libcuda_sim.so}
[ -f "$simulator" ] || { echo "error: no $simulator; run cargo build -p cuda-sim" >&2; exit 1; }

libraries=$(mktemp -d)
trap 'rm -rf "$libraries"' EXIT
ln -s "$(readlink -f "$simulator")" "$libraries/libcuda.so"
# It takes the driver's name, so that whatever opens that finds the simulator behind it.
cc -O2 -Wall -shared -fPIC "$here/runtime.c" -o "$libraries/libcuda.so.1" -Wl,-soname,libcuda.so.1 \
    -isystem "$packages/nvidia/cu13/include" -isystem "$packages/triton/backends/nvidia/include" \
    -L"$libraries" -lcuda

export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
LD_PRELOAD=$libraries/libcuda.so.1${LD_PRELOAD:+:$LD_PRELOAD} "$python" "$@"
