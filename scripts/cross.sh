#!/usr/bin/env bash
# Checks the platforms that an x86-64 Linux machine is not.
#
#   scripts/cross.sh [check | aarch64 [TEST-ARGUMENTS...]]
#
# check     Compiles the crate for macOS and Windows, and runs nothing.
# aarch64   Runs the correctness hazards under qemu-user: with kernel pages of 4, 16 and 64 KiB,
#           and in a 39-bit address space.
#
# With no argument it does both. Rust's libraries for these targets are used where they are
# installed (`rustup target add`); otherwise micromamba puts a toolchain from conda-forge under
# target/cross. apt installs qemu and the linker if they are missing.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly arm=aarch64-unknown-linux-gnu
readonly compile_only=(aarch64-apple-darwin x86_64-pc-windows-msvc)
# A release for which conda-forge has the standard library of every target above.
readonly rust=1.94.0
readonly toolchain=$PWD/target/cross/rust-$rust
export CARGO_TARGET_DIR=$PWD/target/cross

fail() {
    echo "cross.sh: $*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

# Puts a Rust that can build for every given target on the PATH.
need_rust() {
    local target missing=() packages=("rust=$rust")
    for target; do
        [[ -d $(rustc --print target-libdir --target "$target") ]] || missing+=("$target")
    done
    ((${#missing[@]})) || return 0
    if [[ ! -x $toolchain/bin/cargo ]]; then
        have micromamba || fail "run \`rustup target add ${missing[*]}\`, or install micromamba"
        for target in x86_64-unknown-linux-gnu "$arm" "${compile_only[@]}"; do
            packages+=("rust-std-$target=$rust")
        done
        # Its dependencies are a C toolchain, and the machine's own will do.
        micromamba create --quiet --yes --no-deps --prefix "$toolchain" --channel conda-forge \
            "${packages[@]}"
    fi
    PATH=$toolchain/bin:$PATH
}

need_qemu() {
    have qemu-aarch64 && have aarch64-linux-gnu-gcc && [[ -f /usr/aarch64-linux-gnu/lib/crt1.o ]] &&
        return
    local packages=(qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross) as_root=()
    have apt-get || fail "install the equivalents of Debian's ${packages[*]}"
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${packages[@]}"
}

check() {
    need_rust "${compile_only[@]}"
    for target in "${compile_only[@]}"; do
        echo "== $target: compile only"
        cargo check --package tensalloc --target "$target"
    done
}

aarch64() {
    need_rust "$arm"
    need_qemu
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=qemu-aarch64
    export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu HAZARDS_EMULATOR=qemu-aarch64
    # qemu can fork while another of its threads holds the lock of GLib's slice allocator, and the
    # child then hangs: https://gitlab.com/qemu-project/qemu/-/issues/285
    export G_SLICE=always-malloc
    local hazards=(cargo test --package tensalloc --target "$arm" --test hazards --) status=0

    echo "== $arm: 4 KiB pages"
    "${hazards[@]}" "$@" || status=1

    # The tests of threads and forks do not depend on the layout of memory, and are slow here.
    hazards+=(--skip threads:: --skip fork::)
    # qemu 9 lost the option that sets the page size.
    if [[ $(qemu-aarch64 --version) =~ version\ [0-8]\. ]]; then
        for page in 16384 65536; do
            echo "== $arm: $((page / 1024)) KiB pages"
            QEMU_PAGESIZE=$page HAZARDS_PAGE_SIZE=$page "${hazards[@]}" "$@" || status=1
        done
    else
        echo "== $arm: NOT RUN with 16 and 64 KiB pages, which need qemu 8 or older"
    fi

    echo "== $arm: 39-bit addresses"
    QEMU_RESERVED_VA=$((1 << 39)) "${hazards[@]}" "$@" || status=1
    return $status
}

case ${1:-all} in
check) check ;;
aarch64) aarch64 "${@:2}" ;;
all)
    check
    aarch64
    ;;
*) fail "unknown step '$1'; the steps are check and aarch64" ;;
esac
