#!/usr/bin/env python3
"""Requires equal losses, gradient norms and final weights, to the bit.

With one result, between the arms of each pair. With two, between each arm of the second and the
same arm in the first.
"""

import argparse
import sys
from pathlib import Path

from harness import bit_differences, read_pairs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=Path, metavar="RESULT_DIR")
    parser.add_argument("second", type=Path, metavar="RESULT_DIR", nargs="?")
    parser.add_argument("-k", default="", metavar="TEXT", help="only pairs whose name has TEXT")
    parser.add_argument("--transport", help="require that the candidates ran over this")
    args = parser.parse_args()

    first = {pair["name"]: pair for pair in read_pairs(args.first)}
    pairs = [pair for pair in read_pairs(args.second or args.first) if args.k in pair["name"]]
    problems = [] if pairs else [f"no pair is named {args.k!r}"]
    for pair in pairs:
        name, transport = pair["name"], pair["candidate"]["transport"]
        if args.second is None:
            found = bit_differences(pair["baseline"], pair["candidate"])
        elif name in first:
            sides = ["baseline", "candidate"]
            found = [it for side in sides for it in bit_differences(first[name][side], pair[side])]
        else:
            found = [f"it is not in {args.first}"]
        if args.transport not in (None, transport):
            found.append(f"it ran over {transport}")
        problems += [f"{name}: {it}" for it in found]
    print("\n".join(problems) or f"equal bits in {len(pairs)} pairs")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
