"""Simulates one seed after another until enough requests have run, and prints the totals."""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path


def main():
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from simulation.world import simulate

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, required=True, help="the last seed always runs to its end")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    totals, seed, started_s = Counter(), args.seed, time.monotonic()
    while totals["requests"] < args.requests:
        totals.update(simulate(seed))
        seed += 1
    for name, total in sorted(totals.items()):
        print(f"{total:>12,}  {name}")
    elapsed_s = time.monotonic() - started_s
    print(f"Seeds {args.seed} to {seed - 1} passed in {elapsed_s:.0f} s ({time.process_time():.0f} s of CPU time).")


if __name__ == "__main__":
    main()
