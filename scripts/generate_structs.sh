#!/bin/bash
# Regenerates protocol/structs.py from protocol/iotdb.thrift. Needs the Thrift compiler and ruff.
set -euo pipefail
cd "$(dirname "$0")/../src/iotpool/protocol"
output=$(mktemp -d)
trap 'rm -r "$output"' EXIT

thrift -nowarn --gen py:slots,dynamic -out "$output" iotdb.thrift
# The docstrings only repeat __slots__.
sed '/^    """$/,/^    """$/d' "$output/iotdb/ttypes.py" > structs.py
ruff check --quiet --isolated --select F401,I,UP009 --fix structs.py
ruff format --quiet --config format.skip-magic-trailing-comma=true structs.py
