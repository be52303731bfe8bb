#!/usr/bin/env bash
# Checks that a program outside the checkout, and not tensalloc, decides which CUDA version cudarc is
# compiled for; and that one which decides nothing builds without a toolkit, and runs on the simulator.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset CUDARC_CUDA_VERSION
export CARGO_TARGET_DIR=$scratch/target CARGO_PROFILE_DEV_DEBUG=0

# Enters a new program with one more dependency, on a machine whose `nvcc` runs the given command.
program() {
    local name=$1 dependency=$2 nvcc=$3
    echo "== $name"
    mkdir -p "$scratch/$name"/{src,bin}
    cd "$scratch/$name"
    cp "$checkout/scripts/dependant-cuda.rs" src/main.rs
    cp "$checkout/Cargo.lock" .
    cat >Cargo.toml <<TOML
[package]
name = "$name"
edition = "2024"

[dependencies]
tensalloc = { path = "$checkout", features = ["cuda"] }
$dependency

[workspace]
TOML
    printf '#!/bin/sh\n%s\n' "$nvcc" >bin/nvcc
    chmod +x bin/nvcc
    # A new CUDA_HOME makes cudarc look for the toolkit again.
    export PATH=$PWD/bin:$PATH CUDA_HOME=$PWD
}

cudarc() {
    echo "cudarc = { version = \"0.19\", default-features = false, features = [$1] }"
}

# Compiles the program, which fails unless cudarc is compiled for this version.
expect_version() {
    echo "const _: () = assert!(cudarc::driver::sys::CUDA_VERSION == $1);" >>src/main.rs
    cargo check --quiet
}

# The oldest toolkit that cudarc knows, which has the fewest functions.
old_toolkit="printf '\n\n\nCuda compilation tools, release 11.4, V11.4.152\n'"

program names-a-version "$(cudarc '"cuda-12080"')" "$old_toolkit"
expect_version 12080

# As candle does.
program detects-its-version "$(cudarc '"cuda-version-from-build-system", "dynamic-linking"')" "$old_toolkit"
expect_version 11040

program has-no-toolkit "cuda-sim = { path = \"$checkout/crates/cuda-sim\" }" "exit 127"
ln -s "$CARGO_TARGET_DIR/debug/deps/libcuda_sim.so" libcuda.so
LD_LIBRARY_PATH=$PWD CUDA_SIM=fatal=1 cargo run --quiet
