#!/usr/bin/env bash
# Lints the Python code, builds the wheel, installs it in target/python/venv and tests it there.
# It needs Python 3.11 and no PyTorch. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/target/python
manifest=crates/python/Cargo.toml

[ -x "$work/venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$work/venv"
export PATH=$work/venv/bin:$PATH PYO3_PYTHON=$work/venv/bin/python
pip install --quiet --disable-pip-version-check --requirement crates/python/tests/requirements.txt

ruff format --check --quiet
ruff check --quiet
mypy
cargo fmt --manifest-path $manifest --check
cargo clippy --locked --manifest-path $manifest --target-dir "$work/build" -- -D warnings

rm -rf "$work/wheels"
maturin build --locked --release --target-dir "$work/build" --out "$work/wheels"
pip install --quiet --disable-pip-version-check --force-reinstall "$work"/wheels/*.whl
# Python 3.11 has the buffer protocol, but no methods for it.
python -m mypy.stubtest --concise --ignore-unused-allowlist --allowlist <(echo '.*buffer__') tensalloc._native

cargo build --locked --package cuda-sim --target-dir target
CUDA_SIM_LIBRARY=$PWD/target/debug/libcuda_sim.so pytest --quiet -m "not torch" "$@"
