#!/usr/bin/env bash
# Installs what pip's arguments name into a clean environment outside the checkout, and uses it.
set -euo pipefail
directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
python3 -m venv "$directory"
"$directory/bin/pip" install --quiet --no-compile "$@"
cd "$directory"
bin/python -I -c 'import fastbdr; assert fastbdr.filter([1, 1, 9]).tolist() == [True, True, False]'
bin/fastbdr info
bin/fastbdr demo --epochs 5
