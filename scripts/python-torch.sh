#!/usr/bin/env bash
# Runs the tests that need PyTorch, on the wheel that scripts/python.sh built last.
# PYTHON names an interpreter that has a CUDA build of PyTorch, which is left unchanged. Without
# it, about 3 GB is downloaded once. No GPU is needed. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/target/python
venv=$work/torch-venv

compgen -G "$work/wheels/*.whl" >/dev/null || scripts/python.sh
"${PYTHON:-python3}" -m venv "$venv"
install() { "$venv/bin/pip" install --quiet --disable-pip-version-check "$@"; }
requirements=$(<crates/python/tests/requirements-torch.txt)
if [ -n "${PYTHON:-}" ]; then
    requirements=$(grep -v '^torch=' <<<"$requirements")
    packages='import sysconfig; print(sysconfig.get_path("platlib"))'
    "$PYTHON" -c "$packages" >"$("$venv/bin/python" -c "$packages")/borrowed.pth"
fi
install --no-compile --requirement <(echo "$requirements")
install --force-reinstall "$work"/wheels/*.whl

# The tests import PyTorch dozens of times, and only a small part of it.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$work/bytecode
# Most tests keep one core busy, so two run at once.
CUDA_SIM_LIBRARY=$PWD/target/debug/libcuda_sim.so "$venv/bin/python" -m pytest --quiet -m torch \
    --numprocesses 2 --dist worksteal "$@"
