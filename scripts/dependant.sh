#!/usr/bin/env bash
# Builds and runs a program outside the checkout that takes tensalloc as its global allocator:
# once from the output of `cargo package`, and once from a git URL. Both are made from the working
# tree, so uncommitted changes count.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CARGO_TARGET_DIR=$scratch/target

# Runs the program with tensalloc taken from the given source, as Cargo.toml would name it. A
# third argument is a further line for that file.
run_with() {
    local program=$scratch/$1
    mkdir -p "$program/src"
    cp scripts/dependant.rs "$program/src/main.rs"
    cat >"$program/Cargo.toml" <<TOML
${3:-}
[package]
name = "$1"
edition = "2024"

[dependencies]
tensalloc = { $2 }

[workspace]
TOML
    echo "== $1"
    # The default features must build without a C compiler.
    (cd "$program" && CC=false CXX=false cargo run --quiet --release)
}

cargo package --quiet --package tensalloc-heap --package tensalloc --allow-dirty --no-verify --exclude-lockfile
for crate in tensalloc-heap tensalloc; do
    mkdir "$scratch/crate-$crate"
    tar -xzf "$CARGO_TARGET_DIR/package/$crate"-[0-9]*.crate -C "$scratch/crate-$crate" --strip-components=1
done

repository=$scratch/tensalloc.git
git init --quiet --bare "$repository"
snapshot=(git --git-dir "$repository" --work-tree . -c user.name=test -c user.email=test@example.invalid)
"${snapshot[@]}" add --all
"${snapshot[@]}" commit --quiet --message "The working tree"

status=0
# A package names its dependencies by version, as if they had been published.
run_with from-package "path = \"$scratch/crate-tensalloc\"" \
    "patch.crates-io.tensalloc-heap.path = \"$scratch/crate-tensalloc-heap\"" || status=1
run_with from-git "git = \"file://$repository\"" || status=1
exit $status
