#!/bin/sh
# instrument.sh FOLDER FLAGS PRELOAD
# Builds a copy of the package in FOLDER/lib, compiled by $CC with FLAGS. FOLDER/python runs Python with that
# copy, and with the sanitizers' libraries in PRELOAD. Linux only.
set -eu
mkdir -p "$1"
folder=$(cd "$1" && pwd)

echo "Compiling the core into $1. The first time, this takes a few minutes."
# Python's own flags make signed overflow wrap, which would hide it.
IOTPOOL_CFLAGS="-O1 -g1 -fno-omit-frame-pointer -fno-wrapv -fno-sanitize-recover=all $2" \
    python setup.py --quiet build --build-lib "$1/lib" --build-temp "$1/temp"

# Python frees little at exit, so leaks cannot be told. Its own allocator would hide small blocks from view.
cat > "$folder/python" <<EOF
#!/bin/sh
export ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=32:\${ASAN_OPTIONS:-}"
export UBSAN_OPTIONS=print_stacktrace=1 PYTHONMALLOC=malloc
PYTHONPATH="$folder/lib:\${PYTHONPATH:-}" LD_PRELOAD="$3" exec "$(command -v python)" "\$@"
EOF
chmod +x "$folder/python"

cat > "$folder/lib/sitecustomize.py" <<EOF
# Servers, brokers and compilers start without the sanitizers. Another Python gets them from the launcher.
import os, sys

os.environ.pop("LD_PRELOAD", None)
os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(":")[2]
sys.executable = "$folder/python"
EOF

"$folder/python" -c 'import sys, iotpool._core.columns.column as core
sys.exit(None if core.__file__.startswith(sys.argv[1]) else f"{core.__file__} hides the new build")' "$folder"
