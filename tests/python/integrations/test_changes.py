"""What users do to a pipeline after compiling it: the same seed still gives eager's image."""

import copy
import pickle
import random

import accelerate
import diffusers
import pytest
import torch
from diffusers import hooks
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

import families
import stretto
from families.parts import WIDTH, clip_vision
from families.unets import build_controlnet, ip_adapter_weights
from loras import load
from stretto.capture import installation
from stretto.loading import seeded
from support import eager, recordings, relative_error
from twins import TOLERANCE, Twins

pytestmark = pytest.mark.usefixtures("no_grad")
LATENT = {"output_type": "latent"}


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


def components(pipe):
    return {operation.component for operation in stretto.explain(pipe).operations if operation.native}


def native_share(pipe):
    return stretto.explain(pipe).native_fraction


def load_ip_adapter(pipe):
    encoder, processor = clip_vision(0)
    pipe.register_modules(
        image_encoder=encoder, feature_extractor=processor
    )  # as when it comes from a folder
    pipe.load_ip_adapter(ip_adapter_weights(pipe.unet), "", "", image_encoder_folder=None)


def learn_a_word(pipe):
    vectors = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(3))
    pipe.load_textual_inversion({"<fox>": vectors})


def test_assigned_components_are_compiled_with_the_pipelines_options():
    twins = Twins("controlnet", freeze=True)
    twins.check()
    twins.check_effect(lambda pipe: setattr(pipe, "controlnet", build_controlnet(pipe.unet, 1)))
    twins.check_effect(lambda pipe: setattr(pipe, "vae", seeded.build_vae("tiny", 1)))
    twins.check_effect(lambda pipe: setattr(pipe, "unet", seeded.build_unet("tiny", 1)))
    twins.check_effect(load_ip_adapter, ip_adapter_image=families.picture())
    pipe = twins.compiled
    assert components(pipe) == {"text_encoder", "image_encoder", "controlnet", "unet", "vae"}
    assert pipe.unet.forward.options.freeze
    assert twins.python_forwards == set()

    pipe.vae = stretto.compile(seeded.build_vae(), precision="fast")
    assert pipe.vae.forward.options.precision == "fast"
    stretto.restore(pipe).vae = seeded.build_vae()
    twins.eager.vae = seeded.build_vae()
    assert vars(pipe).keys() == vars(twins.eager).keys()
    assert not any(
        installation.find(part) for part in (pipe.unet, pipe.image_encoder, pipe.vae, twins.eager.vae)
    )


def test_a_decoder_assigned_to_a_compiled_vae_is_compiled():
    vae, other, z = stretto.compile(seeded.build_vae()), seeded.build_vae("tiny", 1), torch.randn(1, 4, 8, 8)
    expected = other.decoder(eager(vae.post_quant_conv, z))
    vae.decoder = other.decoder
    assert relative_error(vae.decode(z).sample, expected) < TOLERANCE
    assert any("3x3" in operation.detail for operation in stretto.explain(vae).operations)
    assert not installation.find(stretto.restore(vae).decoder)


def test_a_compiled_pipeline_is_still_the_pipeline(tmp_path):
    pipe, kind = stretto.compile(families.build("sd15")), diffusers.StableDiffusionPipeline
    image = families.run("sd15", pipe, **LATENT)
    assert type(pipe) is kind

    before = recordings(pipe)
    for sharing in (kind.from_pipe(pipe), kind(**pipe.components)):
        assert torch.equal(families.run("sd15", stretto.compile(sharing), **LATENT), image)
    assert recordings(pipe) == before

    for twin in (copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe))):
        twin.unet = seeded.build_unet()
        assert torch.equal(families.run("sd15", twin, **LATENT), image)
        assert "unet" in components(twin)
    pipe.save_pretrained(tmp_path)
    assert "stretto" not in (tmp_path / "model_index.json").read_text()


def test_textual_inversion():
    twins, call = Twins("sd15"), LATENT | {"prompt": "a <fox>"}
    twins.check(**call)
    twins.check_effect(learn_a_word, **call)
    twins.check_effect(lambda pipe: pipe.unload_textual_inversion(), **call)
    assert twins.python_forwards == set()


def test_freeu_slicing_and_fused_projections():
    twins = Twins("sdxl")
    twins.check(**LATENT)
    twins.check_effect(lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.3, 1.4), **LATENT)
    twins.check_effect(lambda pipe: pipe.disable_freeu(), **LATENT)
    twins.check(lambda pipe: pipe.enable_attention_slicing(1), **LATENT)
    twins.check(lambda pipe: (pipe.disable_attention_slicing(), pipe.fuse_qkv_projections()))
    attention = "mid_block.attentions.0.transformer_blocks.0.attn1"
    twins.check_effect(lambda pipe: pipe.unet.get_submodule(attention).to_qkv.weight.mul_(2))
    twins.check_effect(lambda pipe: pipe.unfuse_qkv_projections())
    assert twins.python_forwards == set()
    assert native_share(twins.compiled) > 0.99


class Counting(AttnProcessor2_0):
    calls = 0

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        self.calls += 1
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask) * (
            1 + self.calls % 3
        )


class KeepingMaps(AttnProcessor):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        parts = (attn.to_q(hidden_states), attn.to_k(context), attn.to_v(context))
        query, key, value = map(attn.head_to_batch_dim, parts)
        self.map = attn.get_attention_scores(query, key, attention_mask)
        return attn.to_out[0](attn.batch_to_head_dim(torch.bmm(self.map, value)))


@pytest.mark.parametrize("kind", [Counting, KeepingMaps])
def test_a_custom_processor_really_runs_with_its_products_in_our_kernels(kind):
    twins = Twins("sd15")
    twins.check(lambda pipe: pipe.unet.set_attn_processor(kind()), **LATENT)
    ours, theirs = (next(iter(pipe.unet.attn_processors.values())) for pipe in (twins.compiled, twins.eager))
    torch.testing.assert_close(vars(ours), vars(theirs), rtol=1e-3, atol=1e-4)
    assert native_share(twins.compiled.unet) > 0.99


TILES = {"tile_sample_min_height": 24, "tile_sample_min_width": 24}
TILES |= {"tile_sample_stride_height": 16, "tile_sample_stride_width": 16}


@pytest.mark.parametrize(
    ("family", "tiles", "shape"),
    [
        ("sd15", {}, (2, 4, 10, 9)),
        ("tiny-vae", {}, (2, 4, 66, 4)),
        ("wan", TILES, (2, 16, 2, 2, 4)),
        *slow(("wan", TILES, (2, 16, 4, 3, 4)), ("hunyuan-video", TILES, (2, 16, 3, 3, 4))),
    ],
)
def test_vae_tiling_and_slicing(family, tiles, shape):
    def round_trip():
        pixels = vae.decode(latents)[0]
        encoded = vae.encode(pixels[:1])[0]
        return pixels, getattr(encoded, "parameters", encoded)

    vae, latents = families.build(family).vae, torch.randn(shape)
    whole = vae.decode(latents[:1])[0]
    vae.enable_slicing()
    vae.enable_tiling(**tiles)
    expected = round_trip()
    assert not torch.equal(expected[0][:1], whole)
    stretto.compile(vae)
    for ours, theirs in zip(round_trip(), expected, strict=True):
        assert relative_error(ours, theirs) < TOLERANCE
    assert [o for o in stretto.explain(vae).operations if o.detail == "Python forward"] == []
    assert native_share(vae) > 0.99


def test_callbacks_change_tensors_guidance_and_strengths_between_steps():
    def between(pipe, step, timestep, tensors):
        pipe.set_adapters("a", step / 2)
        if step == 1:
            pipe._guidance_scale = 0.0
            tensors["prompt_embeds"] = tensors["prompt_embeds"][-1:]
        pipe._interrupt = step == 2
        return tensors | {"latents": tensors["latents"].flip(-1)}

    twins, call = Twins("sd15", load("a", 1)), LATENT | {"num_inference_steps": 5}
    twins.check(**call)
    twins.check_effect(
        callback_on_step_end=between, callback_on_step_end_tensor_inputs=["latents", "prompt_embeds"], **call
    )
    assert recordings(twins.compiled.unet) == 2  # one for each batch size


def offload_whole_models(pipe):
    """What `enable_model_cpu_offload` does, which refuses to run without an accelerator."""
    for part in (pipe.text_encoder, pipe.unet, pipe.vae):
        accelerate.cpu_offload_with_hook(part, "cpu")


OFFLOADS = {
    "model": offload_whole_models,
    "sequential": lambda pipe: accelerate.cpu_offload(pipe.unet, "cpu"),
    "blocks": lambda pipe: hooks.apply_group_offloading(pipe.unet, "cpu", num_blocks_per_group=1),
    "leaves": lambda pipe: hooks.apply_group_offloading(pipe.unet, "cpu", offload_type="leaf_level"),
    "casting": lambda pipe: pipe.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
}


@pytest.mark.parametrize(
    ("name", "compile_first"),
    [
        *[("model", True), ("model", False), ("sequential", False), ("blocks", True), ("casting", True)],
        *slow(
            ("sequential", True), ("blocks", False), ("leaves", True), ("leaves", False), ("casting", False)
        ),
    ],
)
def test_offloading_and_layerwise_casting(name, compile_first):
    twins = Twins("sd15") if compile_first else Twins("sd15", OFFLOADS[name])
    twins.check(OFFLOADS[name] if compile_first else None, **LATENT)
    assert native_share(twins.compiled.unet) > 0.97  # the rest is pointwise work between narrow layers
    before = twins.recordings
    twins.check(lambda pipe: pipe.remove_all_hooks() if name == "model" else None, **LATENT)
    assert twins.recordings == before
    assert name != "model" or (twins.python_forwards == set() and installation.find(twins.compiled.unet))
    assert [(p.device, p.dtype) for p in twins.compiled.unet.parameters()] == [
        (p.device, p.dtype) for p in twins.eager.unet.parameters()
    ]
    stretto.restore(twins.compiled)
    twins.check(tolerance=1e-30, **LATENT)


def cache_config(name, pipe):
    skip = {"spatial_attention_block_skip_range": 2, "spatial_attention_timestep_skip_range": (-1, 999)}
    skip["current_timestep_callback"] = lambda: pipe.current_timestep
    if name == "first block":
        return diffusers.FirstBlockCacheConfig(threshold=2.0)
    if name == "pyramid":
        return diffusers.PyramidAttentionBroadcastConfig(**skip)
    return diffusers.FasterCacheConfig(
        **skip, is_guidance_distilled=True, attention_weight_callback=lambda _: 0.5, tensor_format="BCHW"
    )


@pytest.mark.parametrize("name", ["first block", "pyramid", *slow(["faster"])])
def test_cache_hooks_skip_what_they_skip_in_eager(name):
    twins, call = Twins("flux"), LATENT | {"num_inference_steps": 4}
    twins.check(**call)
    twins.check_effect(lambda pipe: pipe.transformer.enable_cache(cache_config(name, pipe)), **call)
    before = twins.recordings
    twins.check(**call)
    assert native_share(twins.compiled.transformer) > 0.98
    assert twins.recordings == before
    twins.check_effect(lambda pipe: pipe.transformer.disable_cache(), **call)
    families.run("flux", stretto.compile(twins.compiled, strict=True), **call)  # replayed whole again


def test_every_stock_scheduler():
    twins = Twins("sd15", strict=True)
    kinds = {*twins.eager.scheduler.compatibles, diffusers.LCMScheduler, diffusers.TCDScheduler}
    config = dict(twins.eager.scheduler.config) | {"skip_prk_steps": True}
    usable = sorted((k for k in kinds if "dummy" not in k.__module__), key=lambda kind: kind.__name__)
    assert len(usable) >= 14
    for kind in usable:
        twins.check(lambda pipe, kind=kind: setattr(pipe, "scheduler", kind.from_config(config)), **LATENT)
    assert recordings(twins.compiled.unet) <= 2  # timesteps are integers or floats


class Walk:
    """Draws changes that are allowed in the pipeline's present state."""

    def __init__(self, seed):
        self.source = random.Random(seed)
        self.adapters, self.fused, self.words, self.images = [], False, False, False
        self.call = dict(LATENT)

    def step(self):
        moves = [self.freeu, self.processors, self.scheduler, self.controlnet, self.arguments, self.weights]
        moves += [self.ip_adapter] * 2 + [self.word, self.hook, self.vae]
        moves += [self.fuse] * 2 + [self.unload] if self.adapters else []
        if not self.fused:
            moves += [self.load] * 3 + ([self.choose] * 3 + [self.swap, self.delete] if self.adapters else [])
        move = self.source.choice(moves)
        return move.__name__, move(
            self.source.choice([0.0, 1.0, self.source.uniform(-1, 1.5)]), self.source.randrange(1000)
        )

    def load(self, strength, n):
        self.adapters.append(f"lora{len(self.adapters)}_{n}")
        return load(self.adapters[-1], n, **({"dora": True} if n % 5 == 0 else {"text": n % 2}))

    def choose(self, strength, n):
        names = self.source.sample(self.adapters, 1 + n % len(self.adapters))
        if n % 4 == 0:
            return lambda pipe: pipe.disable_lora()
        return lambda pipe: (pipe.enable_lora(), pipe.set_adapters(names, [strength] * len(names)))

    def swap(self, strength, n):
        name = self.source.choice(self.adapters)
        return load(name, n, hotswap=True, text=False) if int(name.split("_")[1]) % 5 else None

    def delete(self, strength, n):
        name = self.adapters.pop(n % len(self.adapters))
        return lambda pipe: pipe.delete_adapters(name) if self.adapters else pipe.unload_lora_weights()

    def fuse(self, strength, n):
        fused, self.fused = self.fused, not self.fused
        return lambda pipe: pipe.unfuse_lora() if fused else pipe.fuse_lora(lora_scale=0.5)

    def unload(self, strength, n):
        self.adapters, self.fused = [], False
        return lambda pipe: pipe.unload_lora_weights()

    def freeu(self, strength, n):
        return lambda pipe: pipe.enable_freeu(0.9, 0.3, 1.2, 1.3) if n % 3 else pipe.disable_freeu()

    def processors(self, strength, n):
        kind = (AttnProcessor, AttnProcessor2_0, Counting, KeepingMaps)[n % 4]
        return lambda pipe: (pipe.controlnet if self.images else pipe.unet).set_attn_processor(kind())

    def scheduler(self, strength, n):
        kind = (diffusers.EulerAncestralDiscreteScheduler, diffusers.UniPCMultistepScheduler)[n % 2]
        return lambda pipe: setattr(pipe, "scheduler", kind.from_config(pipe.scheduler.config))

    def controlnet(self, strength, n):
        return lambda pipe: setattr(pipe, "controlnet", build_controlnet(seeded.build_unet(), n))

    def vae(self, strength, n):
        self.call["output_type"] = "np" if n % 2 else "latent"
        return lambda pipe: setattr(pipe, "vae", seeded.build_vae("tiny", n))

    def arguments(self, strength, n):
        self.call |= {
            "controlnet_conditioning_scale": strength,
            "guess_mode": n % 3 == 0,
            "height": 64 + n % 2 * 8,
        }
        self.call["cross_attention_kwargs"] = {"scale": self.source.choice([0, 0.6, 1])}

    def weights(self, strength, n):
        return lambda pipe: pipe.unet.conv_in.weight.data.mul_(1 + strength / 4)

    def ip_adapter(self, strength, n):
        loaded, self.images = self.images, not self.images or n % 3 > 0
        self.call["ip_adapter_image"] = families.picture(n) if self.images else None
        if not loaded:
            return load_ip_adapter
        return lambda pipe: pipe.set_ip_adapter_scale(strength) if self.images else pipe.unload_ip_adapter()

    def word(self, strength, n):
        self.words = not self.words
        self.call["prompt"] = "a <fox>"
        return learn_a_word if self.words else lambda pipe: pipe.unload_textual_inversion()

    def hook(self, strength, n):
        def change(pipe):
            pipe.unet.mid_block._forward_hooks.clear()
            if n % 2:
                pipe.unet.mid_block.register_forward_hook(lambda _, args, out: out * strength)

        return change


@pytest.mark.parametrize("seed", [0, *slow(*zip(range(1, 25)))])
def test_random_sequences_of_changes(seed):
    twins, walk = Twins("controlnet"), Walk(seed)
    for _ in range(12):
        name, change = walk.step()
        print(name)  # shown on a failure
        twins.check(change, **walk.call)
    assert native_share(twins.compiled) > 0.95
