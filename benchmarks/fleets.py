"""Fleets too large to start on one machine: the real claim and rate-limit code in virtual time.

Each row covers five backlogs of 50 minutes, with sessions of 1,000 to 30,000 tokens.
"""

import sys
from pathlib import Path

from common import print_table

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from simulated_fleet import simulate_fleet


def measure_fleets():
    for unit, sizes in (("workers", (7, 20, 30, 60)), ("stock tasks at once", (40, 70, 150))):
        for size in sizes:
            runs = [simulate_fleet(size, (1000, 30_000), 3000, stock=unit != "workers", seed=seed) for seed in range(5)]
            utilization, requests_per_task, requeued, failed = zip(*runs, strict=True)
            yield f"{size} {unit}", f"{min(utilization):.0%}", max(requests_per_task), sum(requeued), sum(failed)


if __name__ == "__main__":
    print_table(["fleet", "of the limit", "requests a task", "requeued", "failed"], measure_fleets())
