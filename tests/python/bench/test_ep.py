import json
from pathlib import Path

import pytest

from stretto.bench.ep import hosts, job, table


@pytest.mark.ep
def test_a_small_run_times_every_rival_that_is_here(command):
    sizes = "--tokens", "3,200", "--hidden", 256, "--experts", 8, "--topk", 3
    status, out, err = command("bench", "ep", *sizes, "--rounds", 1, "--links", 1, "--json", "results.json")
    assert status == 0, out + err
    document = json.loads(Path("results.json").read_text())
    assert document["version"] == 1 and out.strip() == table.render(document)
    few, many = document["results"]
    assert (few["mode"], many["mode"]) == ("low latency", "throughput")
    rivals = {"stretto", "gloo"} | (set() if job.lack_of_mpi() else {"mpi"})
    assert rivals <= set(few["seconds"]) and rivals | {"memcpy"} <= set(many["seconds"])
    assert 2 * 200 * 512 < many["bytes"] <= 4 * 200 * 512
    if hosts.obstacle():
        assert hosts.obstacle() in out
    else:
        (link,) = document["links"]
        assert link["gigabits"] == 1 and 0 < link["bytes"] < many["bytes"] and "1 Gbit/s" in out


@pytest.mark.parametrize(
    "argv",
    [
        ("--experts", "7"),
        ("--topk", "9", "--experts", "8"),
        ("--tokens", "65536", "--ranks", "4"),
        ("--links", "x"),
    ],
)
def test_bad_arguments_are_refused(command, argv):
    status, out, err = command("bench", "ep", *argv)
    assert (status, out) == (2, "") and argv[0] in err
