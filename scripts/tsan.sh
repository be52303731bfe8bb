#!/usr/bin/env bash
# Runs the threaded tests under ThreadSanitizer, after checking that it reports a race. It needs Linux,
# and either rustup's rust-src or micromamba.
#
# No report is suppressed. The sanitizer sees neither fences nor `membarrier`, so the heap's
# `sync/sanitizer.rs` tells it of the two that hand over plain memory: a theft from a thread's bins, and a
# storage's last drop. `tests/hazards` and the tests with `fork` in their names are left out, and races
# between processes are not seen.
set -euo pipefail
cd "$(dirname "$0")/.."

# The standard library is rebuilt, or the sanitizer would not see its locks and channels.
if [[ ! -d $(rustc --print sysroot)/lib/rustlib/src/rust/library ]]; then
    if ! type micromamba >/dev/null 2>&1; then
        echo "the standard library's source is missing: run 'rustup component add rust-src'" >&2
        exit 1
    fi
    version=$(rustc --version | cut -d ' ' -f 2)
    toolchain=$PWD/target/rust-src-$version
    [[ -x $toolchain/bin/rustc ]] ||
        micromamba create --quiet --yes --prefix "$toolchain" --channel conda-forge "rust=$version" "rust-src=$version"
    export PATH=$toolchain/bin:$PATH
fi

# `tensalloc_tsan` keeps storages on the heap. Without it they would take the sanitizer's `malloc`.
export RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=thread --cfg tensalloc_tsan" CARGO_TARGET_DIR=$PWD/target/tsan
# A report ends the process at once, so that it also fails a child that leaves by `_exit`. A child that
# receives shared storages starts a thread, which the sanitizer forbids by default.
export TSAN_OPTIONS="halt_on_error=1 die_after_fork=0 ${TSAN_OPTIONS:-}"

# Takes a test target and options for cargo, and prints the path of its program. The tests and the main crate
# take longer to optimise than to run. The program exports the sanitizer's runtime to the CUDA simulator.
build() {
    cargo rustc --locked -Zbuild-std --target "$(rustc --print host-tuple)" --profile test \
        --config profile.dev.package.tensalloc.opt-level=0 --message-format json-render-diagnostics \
        --test "$@" -- -Clink-arg=-Wl,--export-dynamic |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}

threads=$(build threads)
if report=$("$threads" --ignored --exact control_race 2>&1) ||
    [[ $report != *"ThreadSanitizer: data race"*control_race* ]]; then
    echo "the control race was not reported: $report" >&2
    exit 1
fi
echo "the control race was reported"

failed=()
# Takes a test target and filters for the names of its tests, each of which must match some test.
run() {
    local target=$1 program filter
    shift
    program=$(build "$target")
    for filter; do
        [[ $("$program" --list "$filter") == *": test"* ]] || failed+=("$target (no test matches $filter)")
    done
    # The sanitizer cannot follow a fork that interrupts other threads.
    "$program" --skip fork "$@" || failed+=("$target")
}

run threads
# Unoptimised code builds a private heap on the stack.
RUST_MIN_STACK=$((64 << 20)) run heap stress::
run storage thread registry::
run shared at_once neighbours
run serve workers::
run profile thread

# The sanitizer makes each `dlopen` on its caller's behalf, so the simulator cannot find its other name
# through its own search path.
links=$CARGO_TARGET_DIR/simulator
mkdir -p "$links"
ln -sf "$(dirname "$threads")/libcuda_sim.so" "$links/libcublas.so"
LD_LIBRARY_PATH=$links run cuda_pool thread

# The Linux back end starts no reclaimer beside a sanitizer, which it takes for a hook on `munmap`. The POSIX
# one runs the same reclaimer on a pthread.
threads=$(build threads --features tensalloc-heap/posix-only)
"$threads" || failed+=("threads (POSIX back end)")

if ((${#failed[@]})); then
    printf 'failed: %s\n' "${failed[@]}" >&2
    exit 1
fi
echo "no race was reported"
