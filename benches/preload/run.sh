#!/usr/bin/env bash
# The cost of an allocation and its free under each preloaded allocator, as a Markdown table.
#
#   run.sh instructions|time [LIBRARY]...
#
# It needs c++, valgrind, and by default Debian's libjemalloc2 and libtcmalloc-minimal4.
set -euo pipefail
here=$(dirname "$0")
measure=${1:-}
[[ $measure == instructions || $measure == time ]] || { sed -n '4s/^# */usage: /p' "$0" >&2; exit 2; }
libraries=("${@:2}")
if ((${#libraries[@]} == 0)); then
    cargo build --release --package tensalloc-preload --manifest-path "$here/../../Cargo.toml"
    libraries=("$here/../../target/release/libtensalloc_preload.so" libc.so.6 libjemalloc.so.2
        libtcmalloc_minimal.so.4)
fi

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
c++ -O2 -fno-builtin "$here/pairs.cpp" -o "$scratch/pairs"
for library in "${libraries[@]}"; do
    # The loader only warns of a library that is missing.
    if LD_PRELOAD=$library "$scratch/pairs" malloc 1 2>&1 >/dev/null | grep . >&2; then exit 1; fi
done

executed() {
    LD_PRELOAD=$1 valgrind --tool=callgrind --callgrind-out-file=/dev/null "$scratch/pairs" "$2" "$3" 2>&1 |
        awk '/Collected/ { print $NF }'
}

# The difference of two runs leaves out the start and the end.
instructions() {
    echo $((($(executed "$1" "$2" 200000) - $(executed "$1" "$2" 100000) + 50000) / 100000))
}

# The median of five runs.
nanoseconds() {
    for _ in 1 2 3 4 5; do LD_PRELOAD=$1 "$scratch/pairs" "$2" 1000000; done | sort -n | sed -n 3p
}

[[ $measure == time ]] && measure=nanoseconds
echo "| Pattern |$(printf ' %s |' "${libraries[@]##*/}")"
echo "|---|$(printf -- '---|%.0s' "${libraries[@]}")"
for pattern in malloc calloc new batch cold tensor; do
    row="| $pattern |"
    for library in "${libraries[@]}"; do row+=" $("$measure" "$library" "$pattern") |"; done
    echo "$row"
done
