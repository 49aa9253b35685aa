#!/usr/bin/env bash
# Accepts goldens with a released binary, and holds another binary to them, for every shipped
# built-in scenario that it can read. Bits depend on the machine, so both must run on this one.
#
#   scripts/check_release.sh RELEASED_BINARY BINARY [FLAG...]
#
# The flags go to each `parity run`, as in `--device cuda --steps 5`.
set -euo pipefail

if (($# < 2)); then
    echo "usage: check_release.sh RELEASED_BINARY BINARY [FLAG...]" >&2
    exit 2
fi
released=$1
parity=$2
shift 2
scenarios=()
for scenario in "$(dirname "$0")"/../scenarios/*.toml; do
    if "$released" check "$scenario" --device cpu >/dev/null 2>&1; then scenarios+=("$scenario"); fi
done
((${#scenarios[@]})) || { echo "$released reads none of the scenarios" >&2 && exit 2; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$released" run "${scenarios[@]}" --no-skip --out "$work/released" "$@" >/dev/null
"$released" accept "$work/released" --golden "$work/goldens"
"$parity" run "${scenarios[@]}" --no-skip --out "$work/now" --golden "$work/goldens" "$@"
