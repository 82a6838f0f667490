"""Many seeded histories of the controller under faults: `python -m benchmarks.simulation [HISTORIES [FIRST]]`."""

import gc
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.world import World


def history(seed):
    try:
        return World(seed).run()
    except Exception as error:
        print(f"seed {seed}: {error!r}"[:700], flush=True)
        return Counter({("violation", ""): 1})


def main(histories=10_000, first=0):
    began, counts = time.perf_counter(), Counter()
    with ProcessPoolExecutor(initializer=gc.set_threshold, initargs=(200_000, 50, 100)) as pool:
        for done, tally in enumerate(pool.map(history, range(first, first + histories), chunksize=10), 1):
            counts.update(tally)
            if done % 1000 == 0:
                print(f"{done} done after {time.perf_counter() - began:.0f} s", file=sys.stderr)
    violations = counts.pop(("violation", ""), 0)
    print(f"{histories} histories, {violations} violations, {time.perf_counter() - began:.0f} s")
    print(", ".join(f"{number} {action} {result}" for (action, result), number in sorted(counts.items())))
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
