#!/usr/bin/env bash
# Compares commits of a scratch repository as PyTorch arms. An honest commit must pass, and one
# that halves a gradient must fail and name it. Needs torchrun and transformers on PATH.
#
#   scripts/check_commits.sh [BINARY]
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
parity=$(realpath "${1:-$root/target/release/parity}")
tensor=model.layers.1.input_layernorm.weight

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/repository"
cd "$work/repository"

# Neither the user's settings nor a calling hook's repository may reach the scratch one.
# shellcheck disable=SC2046
unset $(git rev-parse --local-env-vars)
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1

commit() {
    git add --all
    git -c user.name=check -c user.email=check@example.invalid commit --quiet --message "$1"
    git tag "$1"
}

fail() {
    echo "check_commits: $1" >&2
    exit 1
}

git init --quiet --initial-branch main
cp "$root"/scenarios/pytorch/{trainer,parity_record}.py .
cat >commits.toml <<'END'
model = { preset = "llama-tiny" }
data = { seq_len = 32, global_batch = 8 }
train = { steps = 2, lr = 3e-3 }

[trainer.mine]
command = ["torchrun", "--nproc-per-node={ranks}", "--master-port={port}", "{src}/trainer.py", "{settings}"]

[[pair]]
trainer = "mine"
baseline = { layout = "single", rev = "{base}" }
candidate = [{ layout = "single", rev = "honest" }, { layout = "single", rev = "broken" }]
require = ["gradients"]
END
commit first
echo "# This changes no number." >>trainer.py
commit honest
sed -i "s/if name == halved:/if name == \"$tensor\":/" trainer.py
git diff --quiet && fail "trainer.py no longer has the line that the bug is planted in"
commit broken

status=0
"$parity" run commits.toml --set base=first --device cpu --no-skip --out "$work/out" || status=$?
((status == 1)) || fail "parity exited with $status, not 1"

python3 - "$work/out/result.json" "$tensor" "$(git rev-parse first)" <<'END'
import json, sys

path, tensor, base = sys.argv[1:]
honest, broken = json.load(open(path))["pairs"]
if not honest["passed"]:
    sys.exit("check_commits: the honest commit failed")
if broken["passed"] or broken["findings"][0]["tensor"] != tensor:
    sys.exit(f"check_commits: the first finding of the broken commit is not about {tensor}")
if honest["baseline"]["commit"] != base:
    sys.exit("check_commits: the result does not record the baseline's commit")
END
[[ -z $(git status --porcelain) ]] || fail "the checkout was changed"
[[ $(git worktree list | wc -l) == 1 ]] || fail "a worktree was left behind"
echo "the honest commit passes, and the broken one fails on $tensor"
