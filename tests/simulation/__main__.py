"""PYTHONPATH=tests python -m simulation [SEEDS [FIRST]]"""

import logging
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from simulation.trial import check_seed


def check_seeds(seeds):
    seen = Counter()
    logging.disable()  # Each owner that is replaced in mid-effect would say so.
    for seed in seeds:
        try:
            seen.update({getattr(it, "__name__", it): n for it, n in check_seed(seed).items()})
        except Exception as error:
            print(f"Seed {seed}: {error!r}", flush=True)
            seen["BROKEN"] += 1
    return seen


if __name__ == "__main__":
    count, first = (*map(int, sys.argv[1:]), *(100_000, 0)[len(sys.argv) - 1 :])
    seeds = range(first, first + count)
    with ProcessPoolExecutor() as pool:
        seen = sum(
            pool.map(check_seeds, [seeds[at : at + 250] for at in range(0, count, 250)]), Counter()
        )
    print(f"{count:,} seeds: " + ", ".join(f"{n:,} {it}" for it, n in sorted(seen.items())))
    sys.exit(1 if seen["BROKEN"] else 0)
