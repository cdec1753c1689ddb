"""A forward that changes the lists and dicts among its arguments is replayed whole."""

from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderKLWan

import stretto
from support import Function, assert_close, reasons, recordings, relative_error

pytestmark = pytest.mark.usefixtures("no_grad")


def test_lists_and_dicts_are_edited_in_place_on_every_call():
    def step(x, memory, notes):
        y = x + memory["past"][0]
        memory["past"][0] = y[1:].mean(0)
        memory["last"] = (x, y)
        memory["marker"] = notes.pop()
        del memory["spent"]
        notes.append(len(notes))
        return y, memory

    module = stretto.compile(Function(step))
    for _ in range(3):
        x, start, marker = torch.randn(3, 2), torch.randn(2), SimpleNamespace()
        ours, theirs = ({"spent": 1, "past": [start]} for _ in range(2))
        past, notes = ours["past"], ["a", marker]
        y, returned = module(x, ours, notes)
        assert_close(y, step(x, theirs, ["a", marker])[0])
        assert returned is ours and ours["past"] is past and list(ours) == list(theirs)
        assert ours["last"][0] is x and ours["last"][1] is y and ours["marker"] is marker
        assert_close(past, theirs["past"])
        assert notes == ["a", 1]
    assert recordings(module) == 1
    assert reasons(module) == ""


def test_a_list_that_the_module_also_holds_is_not_taken_for_a_private_one():
    def step(x, counts):
        counts[0] += 1
        return x * own[0]

    own = [1]
    module = stretto.compile(Function(step))
    assert module(torch.ones(1), [1]).item() == 1
    assert module(torch.ones(1), own).item() == 2
    assert own == [2]


def test_other_changes_to_arguments_happen_once_in_python():
    def step(x, items, counter):
        items.append(x + 1)
        counter.calls += 1

    items, counter = [], SimpleNamespace(calls=0)
    module = stretto.compile(Function(step))
    module(torch.ones(1), items, counter)
    assert (items, counter.calls) == ([2], 1)
    assert "changes its arguments" in reasons(module)


def test_a_causal_vae_needs_as_many_recordings_for_any_number_of_frames():
    counts = []
    for frames in (4, 7):
        vae = AutoencoderKLWan(base_dim=4, z_dim=16, dim_mult=[1, 1, 1, 1], num_res_blocks=1).eval()
        latents = torch.randn(1, 16, frames, 2, 2)
        video = vae.decode(latents).sample
        mean = vae.encode(video).latent_dist.mean
        stretto.compile(vae)
        assert relative_error(vae.decode(latents).sample, video) < 1e-4
        assert relative_error(vae.encode(video).latent_dist.mean, mean) < 1e-4
        assert [o for o in stretto.explain(vae).operations if o.detail == "Python forward"] == []
        counts.append(recordings(vae))
    assert counts[0] == counts[1]
