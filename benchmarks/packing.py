"""How much is placed of a catalog that is known to fit: `python -m benchmarks.packing`."""

import statistics
import tempfile
from pathlib import Path

from tests.support.full_fleet import full_fleet, wanted


def placed(size, seed):
    with tempfile.TemporaryDirectory() as folder:
        site = full_fleet(Path(folder), size, seed)
        return len(site.plan().steps) / wanted(site)


if __name__ == "__main__":
    for size, seeds in (4, 200), (10, 200), (100, 50), (1000, 5):
        shares = [placed(size, seed) for seed in range(seeds)]
        print(f"{size} nodes, {seeds} seeds: mean {statistics.mean(shares):.2%}, least {min(shares):.2%}")
