import json
from pathlib import Path

import pytest
import torch

import attention_reference as reference
from stretto.attention.sparse import tiles
from stretto.bench import turns
from stretto.bench.attention import flash, shapes, sparse, timing
from stretto.cli.bench import attention as bench


def test_a_quick_run_shows_every_section_in_the_table_and_the_json(command):
    status, out, err = command("bench", "attention", "--quick", "--rounds", 2, "--json", "results.json")
    assert status == 0, out + err
    document = json.loads(Path("results.json").read_text())
    sections = document["sections"]
    assert (document["version"], document["quick"], list(sections)) == (1, True, list(bench.SECTIONS))
    assert out.strip() == bench.render(document) and "tiny shapes" in out
    assert [row["name"] for row in sections["flash"]["rows"]] == [each.name for each in shapes.DENSE]
    for row in sections["flash"]["rows"]:
        assert row["error"] < 1e-5 and len(row["seconds"]["flash"]) == len(row["seconds"]["pytorch"]) == 2
        assert f"{row['against_pytorch']:.2f}x" in out
    assert all(
        0 < row["density"] < 1.001 and f"{row['density']:.1%}" in out for row in sections["sparse"]["rows"]
    )
    assert all(0 < row["self_attention_seconds"] < row["seconds"][0] for row in sections["wan-block"]["rows"])
    for row in sections["decode"]["rows"]:
        assert row["bytes"] == 2 * 2 * 64 * 8 * {"fp32": 512, "bf16": 256, "int8": 132}[row["cache"]]
        assert f"{row['share_of_bandwidth']:.0%}" in out
    assert all(row["cosine"] > 0.999 for row in sections["sage"]["rows"])
    assert sections["sage"]["instruction"] in out
    assert [len(each) for each in sections["memory"]["added_bytes"].values()] == [2] * 4


def test_a_section_that_fails_loses_no_other(command, monkeypatch):
    monkeypatch.setattr(flash, "measure", lambda run: 1 / 0)
    threads = torch.get_num_threads()
    argv = "--quick", "--rounds", 1, "--sections", "sage,flash", "--threads", 1, "--json"
    status, out, err = command("bench", "attention", *argv)
    document = json.loads(out)
    assert (status, list(document["sections"]), document["threads"]) == (1, ["sage"], 1)
    assert "ZeroDivisionError" in document["failures"]["flash"] and "flash failed" in err
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("argv", [("--sections", "flsah"), ("--rounds", "0"), ("--against", "eager")])
def test_bad_arguments_are_refused(command, argv):
    status, out, err = command("bench", "attention", *argv)
    assert (status, out) == (2, "") and argv[0] in err


def test_rivals_take_turns_and_a_ratio_is_the_median_of_the_rounds():
    order = []
    seconds = timing.Run(True, 1, 3, 1.0).interleaved({name: lambda n=name: order.append(n) for name in "ab"})
    assert "".join(order) == "aabb" + "ba" + "ab" and [len(each) for each in seconds.values()] == [3, 3]
    assert turns.ratio([2, 40, 9], [1, 10, 3]) == 3


def test_density_counts_the_tokens_of_ragged_tiles():
    grid, tile, window = (5, 7, 9), (2, 2, 4), (1, 3, 1)
    video, expected = (
        tiles.Video(grid, tile, (0,)),
        reference.sliding_window(grid, tile, window).double().mean(),
    )
    mask = tiles.window_mask(video.counts, window, torch.device("cpu"))
    for rows in (mask, mask[reference.tile_numbers(grid, tile)]):
        assert sparse._density(rows, video) == pytest.approx(float(expected))
