#!/usr/bin/env bash
# Checks that everything a user builds compiles on the `rust-version` that Cargo.toml declares.
set -euo pipefail
cd "$(dirname "$0")/.."

version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
if type micromamba >/dev/null 2>&1; then
    toolchain=$PWD/target/rust-$version
    [[ -x $toolchain/bin/rustc ]] ||
        micromamba create --quiet --yes --prefix "$toolchain" --channel conda-forge "rust=$version"
    export PATH=$toolchain/bin:$PATH
else
    rustup toolchain install --profile minimal "$version"
    export RUSTUP_TOOLCHAIN=$version
fi
rustc --version | grep "^rustc $version\."

# Nothing built here is timed, and build scripts compile fastest unoptimised.
export CARGO_TARGET_DIR=$PWD/target/oldest CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=0
cargo check --locked --all-features --workspace --exclude tensalloc-loom --exclude weaken
cargo check --locked --manifest-path crates/python/Cargo.toml
