#!/usr/bin/env bash
# Tests the page of `tensalloc report` in Chromium: $CHROMIUM, or the one on PATH. It fails without one.
set -euo pipefail
cd "$(dirname "$0")/.."

log=$(mktemp)
trap 'rm -f "$log"' EXIT
# With --workspace, this reuses what `cargo test --workspace` has built.
cargo test --workspace --test report -- --ignored --test-threads 1 | tee "$log"
if ! grep -q '^test result: ok\. [1-9]' "$log"; then
    echo "no browser test ran" >&2
    exit 1
fi
