#!/usr/bin/env bash
# Replays each trace on the simulator, for docs/performance.md: scripts/cuda-figures.sh TRACE...
#
# It prints reserved over requested bytes, the stream waits, that ratio with waits forbidden, and the
# milliseconds of driver memory calls in each step after the first.
set -euo pipefail

root=$(dirname "$0")/..
cargo build --release --manifest-path "$root/Cargo.toml" --package tensalloc-cli --package cuda-sim

replay() { "$root/target/release/tensalloc" replay "$@" --device sim --json; }

for trace in "$@"; do
    python3 - "$(basename "$trace" .trace)" "$(replay "$trace")" "$(replay "$trace" --no-stream-waits)" <<'END'
import json, sys

waits, alone = map(json.loads, sys.argv[2:])
ratios = [f"{run['peak_reserved_bytes'] / run['peak_live_bytes']:.3f}" for run in (waits, alone)]
cost = waits["driver_ms_per_step_after_first"] or 0
print(sys.argv[1], ratios[0], waits["stream_waits"], ratios[1], f"{cost:.2f}")
END
done
