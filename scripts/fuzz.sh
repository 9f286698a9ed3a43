#!/bin/sh
# fuzz.sh SECONDS [TARGET...]: fuzzes these targets of fuzz/, or all, for SECONDS each.
set -eu
seconds=$1
shift
tools=$PWD/build/fuzz/tools
[ -d "$tools" ] || python -m pip install --quiet --disable-pip-version-check --target "$tools" "atheris>=3"
# Only clang can give libFuzzer the coverage of compiled code. atheris brings the sanitizers' library.
# Cython's own code adds 0 to NULL, which is harmless, and which the check of pointers would report.
flags="-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=pointer-overflow"
CC=clang scripts/instrument.sh build/fuzz "$flags" "$tools/asan_with_fuzzer.so"
[ $# -gt 0 ] || set -- frames statuses blocks segments layouts line_protocol
for target; do
    log=build/fuzz/$target.log
    echo "Fuzzing $target for $seconds s, into $log."
    if ! PYTHONPATH=$tools build/fuzz/python -m fuzz "$target" "$seconds" >"$log" 2>&1; then
        grep -Ev '^(#[0-9]|INFO:)' "$log"
        exit 1
    fi
    grep '^#.*DONE' "$log"
done
