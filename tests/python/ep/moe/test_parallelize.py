import copy
import json

import pytest
import torch

import stretto
from moe_models import build, generate, held_experts, prompt
from stretto import ep
from stretto.ep.group import experts_of

slower = pytest.mark.ep


def _generate(me, family, transport):
    whole, model = build(family), ep.parallelize(build(family), buffer=me.buffer(transport))
    assert held_experts(model) == len(experts_of(me.rank, me.size, held_experts(whole)))
    if me.rank == 1 and me.size > 2:
        with ep.serving(model):
            pass
    else:
        assert generate(model, me.rank) == generate(whole, me.rank)
    with torch.no_grad():
        ids = prompt(me.rank)
        torch.testing.assert_close(model(ids).logits, whole(ids).logits, atol=2e-5, rtol=1e-4)
    report = stretto.explain(model)
    return report.native_fraction, {each.reason for each in report.fallbacks}


@pytest.mark.parametrize(
    ("family", "size"),
    [
        ("mixtral", 1),
        ("mixtral", 2),
        ("qwen3", 3),
        ("deepseek", 3),
        pytest.param("deepseek", 4, marks=slower),
        pytest.param("mixtral", 8, marks=slower),  # three ranks hold no expert
    ],
)
def test_ranks_generate_the_whole_models_tokens_from_their_own_prompts(ranks, transport, family, size):
    assert ranks(size).run(_generate, family, transport)[0] == (1, set())


def test_experts_that_the_kernel_lacks_run_in_pytorch_and_explain_says_why(ranks, transport):
    native, (reason,) = ranks(3).run(_generate, "gpt_oss", transport)[0]
    assert native == 0
    assert "plain gate" in reason


def test_these_models_tokens_depend_on_their_experts():
    for family in ("mixtral", "qwen3", "deepseek"):
        model = build(family)
        before = generate(model, 2)
        experts = model.model.layers[-1].mlp.experts
        experts.down_proj.data = experts.down_proj.roll(1, 0)
        assert generate(model, 2) != before


def _bfloat16(me, transport):
    exact, plain = build("qwen3").bfloat16().float(), build("qwen3").bfloat16()
    model = ep.parallelize(build("qwen3").bfloat16(), buffer=me.buffer(transport))
    x, choices, weights = (
        torch.randn(50, 32).bfloat16(),
        torch.randint(7, (50, 2)),
        torch.rand(50, 2).bfloat16(),
    )
    with torch.no_grad():
        wanted = exact.model.layers[0].mlp.experts(x.float(), choices, weights.float())
        ours, theirs = (each.model.layers[0].mlp.experts(x, choices, weights) for each in (model, plain))
    assert ours.dtype == torch.bfloat16
    assert (ours - wanted).norm() < (theirs - wanted).norm()
    # The second product takes bf16, as the first does. Nothing after it is rounded but the whole sum.
    experts = exact.model.layers[0].mlp.experts
    gate, up = torch.einsum("tkoi,ti->tko", experts.gate_up_proj[choices], x.float()).chunk(2, -1)
    inner = (experts.act_fn(gate) * up).bfloat16().float()
    summed = torch.einsum("tkoi,tki,tk->to", experts.down_proj[choices], inner, weights.float())
    assert (ours != summed.bfloat16()).float().mean() < 0.01


def test_bfloat16_is_rounded_once(ranks, transport):
    ranks(3).run(_bfloat16, transport)


def _own_pace(me, transport):
    whole, model = build("mixtral"), ep.parallelize(build("mixtral"), buffer=me.buffer(transport))

    def fail(*_):
        raise KeyError("between two layers")

    with ep.serving(model), torch.no_grad():
        if me.rank == 0:
            with model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(KeyError):
                model(prompt(0))
        if me.rank == 1:  # one layer by itself, with another number of choices, and some of them empty
            inputs = torch.randn(4, 32), torch.randint(5, (4, 3)), torch.rand(4, 3)
            ours, theirs = (each.model.layers[1].mlp.experts for each in (model, whole))
            got = ours(
                inputs[0], torch.cat([inputs[1], torch.full((4, 1), 5)], 1), inputs[2][:, [0, 1, 2, 2]]
            )
            torch.testing.assert_close(got, theirs(*inputs))
            with pytest.raises(IndexError, match="got 6"):
                ours(inputs[0], torch.full((4, 3), 6), inputs[2])
        for call in range(3 - me.rank):
            assert generate(model, call) == generate(whole, call)
        with pytest.raises(RuntimeError, match=r"outside stretto\.ep\.serving"):
            ep.rebalance(model)

    if me.rank == 0:
        with pytest.raises(IndexError):
            model.generate(torch.tensor([[1000]]), max_new_tokens=2)
    else:
        assert generate(model, me.rank) == generate(whole, me.rank)


def test_ranks_go_at_their_own_pace_and_one_ranks_error_is_its_own(ranks, transport):
    ranks(3).run(_own_pace, transport)


def _train(me, family, transport, checkpoints):
    whole, model = build(family).train(), ep.parallelize(build(family), buffer=me.buffer(transport)).train()
    if checkpoints:
        model.gradient_checkpointing_enable()
    model(prompt(me.rank), labels=prompt(me.rank)).loss.backward()
    losses = [whole(prompt(rank), labels=prompt(rank)).loss for rank in range(me.size)]
    own = experts_of(me.rank, me.size, held_experts(whole))
    names, parameters = zip(*whole.named_parameters(), strict=True)
    of_all = torch.autograd.grad(sum(losses), parameters, retain_graph=True)
    of_own = torch.autograd.grad(losses[me.rank], parameters)
    for name, shared, alone in zip(names, of_all, of_own, strict=True):
        wanted = shared[own.start : own.stop] if ".experts." in name else alone
        torch.testing.assert_close(model.get_parameter(name).grad, wanted, atol=2e-5, rtol=1e-4)

    with ep.serving(model):
        loss = model(prompt(0), labels=prompt(0)).loss if me.rank == 0 else None
    if loss is not None:
        torch.testing.assert_close(loss, losses[0])
        with pytest.raises(RuntimeError, match="every rank must make the same calls"):
            loss.backward()


@pytest.mark.parametrize(
    ("family", "size", "checkpoints"), [("qwen3", 3, True), pytest.param("gpt_oss", 8, False, marks=slower)]
)
def test_experts_get_all_ranks_gradients_and_the_rest_their_own(ranks, transport, family, size, checkpoints):
    ranks(size).run(_train, family, transport, checkpoints)


def _experts_fail(me, transport):
    model = ep.parallelize(build("mixtral"), buffer=me.buffer(transport))
    if me.rank == 1:
        model.model.layers[1].mlp.experts.act_fn = torch.nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        generate(model, me.rank)
    with pytest.raises(RuntimeError, match="has lost step"):
        generate(model, me.rank)
    return getattr(caught.value, "ranks", None)


def test_a_failure_inside_one_ranks_experts_reaches_the_others(ranks, transport):
    assert ranks(2).run(_experts_fail, transport) == [(1,), None]


def _refusals(me, transport):
    buffer, first = me.buffer(transport), me.rank == 0

    def refused(model, kind, text):
        before = {name: (value, value.shape) for name, value in model.named_parameters()}
        members = [set(vars(module)) for module in model.modules()]
        with pytest.raises(kind, match=text):
            ep.parallelize(model, buffer=buffer)
        assert all(
            before[name][0] is p and before[name][1] == p.shape for name, p in model.named_parameters()
        )
        assert members == [set(vars(module)) for module in model.modules()]

    refused(torch.nn.Linear(2, 2), ValueError, "this Linear has none")
    refused(build("mixtral", seed=me.rank), ValueError, "same weights; rank 1 differs")
    refused(build("mixtral").double(), ValueError, "float64")
    refused(build("mixtral").to("meta"), ValueError, "meta device")
    model = build("mixtral")
    if first:
        model.model.layers[1].mlp.experts.register_buffer("scales", torch.ones(5))
    refused(model, ValueError if first else RuntimeError, "layers.1.mlp.experts cannot be sharded")

    model = build("mixtral")
    with pytest.raises(ValueError, match="is not sharded"):
        ep.serving(model)
    ep.parallelize(model, buffer=buffer)
    refused(model, ValueError, "already sharded")
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="only this rank's experts"):
        model.save_pretrained("nowhere")


def test_a_refusal_on_any_rank_leaves_every_model_unchanged(ranks, transport):
    ranks(2).run(_refusals, transport)


def _in_a_subgroup(me):
    group = torch.distributed.new_group([0, 2])
    if me.rank != 1:
        model = ep.parallelize(build("mixtral"), group)
        assert generate(model, me.rank) == generate(build("mixtral"), me.rank)
        return held_experts(model)


def test_a_group_may_be_some_of_the_ranks(ranks):
    assert ranks(3).run(_in_a_subgroup) == [3, None, 2]


def _compiled_and_traced(me, folder, transport):
    whole, model = build("mixtral"), ep.parallelize(build("mixtral"), buffer=me.buffer(transport))
    stretto.compile(model)
    with stretto.profile(folder / f"{me.rank}.json"):
        assert generate(model, me.rank) == generate(whole, me.rank)
    assert {"experts", "linear"} <= {each.name for each in stretto.explain(model).operations if each.native}
    assert generate(stretto.restore(model), me.rank) == generate(whole, me.rank)
    return {event["name"] for event in json.loads((folder / f"{me.rank}.json").read_text())["traceEvents"]}


@slower
def test_the_other_layers_can_be_compiled_and_all_show_in_a_trace(ranks, tmp_path, transport):
    for names in ranks(2).run(_compiled_and_traced, tmp_path, transport):
        assert {
            "experts",
            "linear",
            "transfer",
            "ep.combine",
            "MixtralForCausalLM.model.layers.1.mlp.experts",
        } <= names
