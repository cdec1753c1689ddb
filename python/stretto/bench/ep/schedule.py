"""Measures on one host, and then across pretend hosts at each speed of link."""

from collections.abc import Sequence
from typing import Any

from stretto.bench.ep import hosts, job
from stretto.bench.schedule import progress

VERSION = 1


def measure(wanted: job.Job, links: Sequence[float]) -> dict[str, Any]:
    progress("Measuring on one host")
    document = {"version": VERSION, "benchmark": "ep", "job": wanted._asdict(), **job.run(wanted)}
    document |= {"links": [], "skipped": [f"Open MPI {lack}"] if (lack := job.lack_of_mpi()) else []}
    obstacle = links and ("pretend hosts need --ranks 2" if wanted.ranks != 2 else hosts.obstacle())
    if obstacle:
        document["skipped"].append(obstacle)
        return document
    for gigabits in links:
        progress("Measuring across pretend hosts")
        with hosts.Hosts(2) as pretend:
            if gigabits:
                pretend.limit(gigabits)
            across = job.run(wanted._replace(tokens=(max(wanted.tokens),), across_hosts=True), pretend)
        document["links"].append({"gigabits": gigabits, **across["results"][0]})
    return document
