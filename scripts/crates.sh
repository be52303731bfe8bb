#!/usr/bin/env bash
# Runs the unit and integration tests of other people's crates, from their published source, with
# the working tree's tensalloc as the global allocator of every test binary. Its debug assertions
# are on. Arguments replace the list of crates: `scripts/crates.sh smallvec@1.15.1`.
set -euo pipefail
cd "$(dirname "$0")/.."
tensalloc=$PWD

# Buffers that grow and cross threads; aligned tables that rehash; work stealing on all cores.
crates=(bytes@1.10.1 hashbrown@0.15.5 rayon@1.11.0)
(($# == 0)) || crates=("$@")

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CARGO_TARGET_DIR=$scratch/target CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=0

# Copies the source of NAME@VERSION to the folder of that name.
fetch() {
    local name=${1%@*} version=${1#*@} fetcher=$scratch/fetch-$1 manifest
    cargo new --quiet --lib --vcs none --name fetcher "$fetcher"
    echo "$name = \"=$version\"" >>"$fetcher/Cargo.toml"
    manifest=$(cargo metadata --quiet --format-version 1 --manifest-path "$fetcher/Cargo.toml" |
        grep -o "\"manifest_path\":\"[^\"]*/$name-$version/Cargo.toml" | cut -d '"' -f 4)
    cp -R "$(dirname "$manifest")" "$scratch/$1"
}

# Gives the test binary with this root file the allocator, and a test that fails without it.
convert() {
    cat >>"$1" <<'RUST'

#[cfg(test)]
mod on_tensalloc {
    extern crate std;
    extern crate tensalloc;
    use self::tensalloc::Tensalloc;

    #[global_allocator]
    static ALLOC: Tensalloc = Tensalloc;

    #[test]
    fn is_active() {
        for &size in &[100, 1 << 20] {
            let block = std::hint::black_box(std::vec::Vec::<u8>::with_capacity(size));
            assert!(Tensalloc.usable_size(block.as_ptr()) >= Some(size));
        }
    }
}
RUST
}

# Sums a log of `cargo test`. Fails if a binary ran tests and did not show its allocator.
summarise() {
    awk -v crate="$1" '
        /^test on_tensalloc::is_active \.\.\. ok/ { proved = 1 }
        /^test result:/ {
            if ($4 + $6 > 0) { binaries++; unproved += !proved }
            passed += $4 - proved; failed += $6; ignored += $8; proved = 0
        }
        END {
            printf "%s: %d passed, %d failed, %d ignored, in %d binaries\n",
                crate, passed, failed, ignored, binaries
            if (unproved) print crate ": " unproved " binaries were not on tensalloc"
            exit !(passed > 0 && failed == 0 && unproved == 0)
        }'
}

run_suite() {
    local log=$scratch/$1.log targets=(--lib) status=0
    cd "$scratch/$1"
    printf '\n[dev-dependencies.tensalloc]\npath = "%s"\n' "$tensalloc" >>Cargo.toml
    convert src/lib.rs
    for file in tests/*.rs; do
        if grep -q global_allocator "$file"; then
            echo "$1: $file is left out, since it has an allocator of its own"
        else
            convert "$file"
            targets+=(--test "$(basename "$file" .rs)")
        fi
    done
    RUSTFLAGS=--cap-lints=allow cargo test --no-fail-fast --color never "${targets[@]}" \
        --config profile.dev.package.tensalloc.opt-level=2 >"$log" 2>&1 || status=1
    summarise "$1" <"$log" || status=1
    ((status == 0)) || grep -v '\.\.\. ok$' "$log" | tail -n 100 >&2
    return $status
}

shopt -s nullglob
status=0
for crate in "${crates[@]}"; do
    fetch "$crate"
    run_suite "$crate" || status=1
done
exit $status
