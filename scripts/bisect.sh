#!/usr/bin/env bash
# Runs a parity command for `git bisect run`. A commit that cannot be judged (exit 2 or 3) is
# skipped, where git would call it bad.
#
#   git bisect run /path/to/bisect.sh parity run checks.toml --golden /path/to/goldens

# Above 127, git stops the search.
if (($# == 0)) || ! command -v "$1" >/dev/null; then
    echo "usage: bisect.sh COMMAND [ARGUMENT...], where COMMAND exists" >&2
    exit 128
fi

"$@"
status=$?
case $status in
0 | 1) exit "$status" ;;
# 101 is cargo's failed build, and Rust's panic.
2 | 3 | 101) exit 125 ;;
*) exit $((status > 127 ? status : 128)) ;;
esac
