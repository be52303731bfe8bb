#!/usr/bin/env bash
# Measures `tensalloc plan`, for docs/performance.md.
#
#   scripts/plan-figures.sh FILE...   Searches each trace or CSV for 10 seconds.
#   scripts/plan-figures.sh           Makes a first plan of 100,000 and of 1,000,000 buffers.
#
# It needs GNU time. TENSALLOC names a command that is already built.
set -euo pipefail

if [[ -z ${TENSALLOC-} ]]; then
    root=$(dirname "$0")/..
    cargo build --release --manifest-path "$root/Cargo.toml" --package tensalloc-cli
    TENSALLOC=$root/target/release/tensalloc
fi

for file in "$@"; do
    echo "$(basename "$file") $("$TENSALLOC" plan "$file" --seconds 10 --json)"
done
(($# == 0)) || exit 0

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# Prints COUNT buffers of one SHAPE, with sizes spread evenly in logarithm from 64 B to 16 MiB.
generate() {
    awk -v shape="$1" -v count="$2" '
        function random() { return (state = state * 48271 % 2147483647) / 2147483647 }
        BEGIN {
            state = 1
            print "id,lower,upper,size,alignment"
            for (i = 0; i < count; i++) {
                if (shape == "short") life = 200 * random()
                if (shape == "long") life = count * random()
                if (shape == "training") life = i % 4 ? 8 * random() : 2 * (count - i)
                printf "%d,%d,%d,%d,64\n", i, i, i + 1 + life, 64 * 2 ^ (18 * random())
            }
        }'
}

for shape in short long training; do
    for count in 100000 1000000; do
        generate $shape $count >"$scratch/in.csv"
        for _ in 1 2 3; do
            echo -n "$shape $(command time -o "$scratch/time" -f '%e s, %M KiB' \
                "$TENSALLOC" plan "$scratch/in.csv" --seconds 0 --json -o "$scratch/out.csv") "
            cat "$scratch/time"
        done
    done
done
