"""Tiny random models of diffusers give what they give on their default attention."""

import contextlib
import importlib.util

import pytest
import torch
import torch.distributed as dist
from processes import World

import attentile

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("diffusers"), reason="needs diffusers")]


def flux():
    from diffusers import FluxTransformer2DModel

    sizes = {"in_channels": 4, "attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    model = FluxTransformer2DModel(
        **sizes, num_layers=1, num_single_layers=1, joint_attention_dim=8, pooled_projection_dim=8
    )
    inputs = {"hidden_states": torch.randn(2, 12, 4), "encoder_hidden_states": torch.randn(2, 6, 8)}
    inputs |= {"pooled_projections": torch.randn(2, 8), "img_ids": torch.randn(12, 3), "txt_ids": torch.randn(6, 3)}
    return model, inputs | {"timestep": torch.ones(2)}


def masked_flux():
    model, inputs = flux()
    return model, inputs | {"joint_attention_kwargs": {"attention_mask": torch.rand(2, 18) > 0.3}}


def wan():
    from diffusers import WanTransformer3DModel

    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "rope_max_seq_len": 16}
    model = WanTransformer3DModel(**sizes, num_attention_heads=2, attention_head_dim=12, num_layers=1)
    inputs = {"hidden_states": torch.randn(2, 4, 2, 4, 6), "encoder_hidden_states": torch.randn(2, 6, 8)}
    return model, inputs | {"timestep": torch.ones(2)}


def unet():
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [16], "norm_num_groups": 4, "cross_attention_dim": 8, "attention_head_dim": 2}
    inputs = {"sample": torch.randn(2, 4, 4, 4), "encoder_hidden_states": torch.randn(2, 6, 8), "timestep": 1}
    return UNet2DConditionModel(**blocks, **sizes, layers_per_block=1), inputs | {
        "encoder_attention_mask": torch.ones(2, 6).tril(2)
    }


def results(model, inputs):
    out = model(**inputs).sample
    gradients = torch.autograd.grad(out.sin().sum(), [*model.parameters()], materialize_grads=True)
    return out, torch.cat([x.flatten() for x in gradients])


@pytest.mark.parametrize("build", [flux, masked_flux, wan, unet])
def test_outputs_and_gradients(build):
    torch.manual_seed(0)
    model, inputs = build()
    expected = results(model, inputs)
    attentile.compat.diffusers.register(), attentile.compat.diffusers.register()
    with attentile.explain() as report:
        if build is unet:  # its layers call PyTorch's function themselves
            with attentile.compat.sdpa.activate():
                found = results(model, inputs)
        else:
            model.set_attention_backend("attentile")
            found = results(model, inputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert {x.kind.direction for x in report.rows} == {"forward", "backward"}


def run_in_parallel(group):
    from diffusers import ContextParallelConfig
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    attentile.compat.diffusers.register()
    for degree in ("ring_degree", "ulysses_degree"):
        for build in (flux, wan):
            torch.manual_seed(0)
            model, inputs = build()
            expected = model(**inputs).sample
            model.set_attention_backend("attentile")
            model.enable_parallelism(config=ContextParallelConfig(**{degree: 2}))
            torch.testing.assert_close(model(**inputs, return_dict=False)[0], expected, rtol=1e-4, atol=1e-4)

        x, kept, own = (
            torch.randn(2, 11, 2, 8, requires_grad=True),
            torch.rand(2, 11) > 0.4,
            [slice(7), slice(7, 11)][dist.get_rank(group)],
        )
        parallel = {"backend": "attentile", "parallel_config": model._parallel_config}
        for mask in (kept, torch.randn(2, 1, 1, 11)):
            whole = dispatch_attention_fn(x, x, x, mask)
            for given in (mask, mask[..., own]):
                out = dispatch_attention_fn(*[x[:, own]] * 3, given, **parallel)
                torch.testing.assert_close(out, whole[:, own])
            gradients = (torch.autograd.grad(y.sin().sum(), x)[0][:, own] for y in (out, whole))
            torch.testing.assert_close(*gradients)
        with pytest.raises(NotImplementedError, match="a mask must be"):
            dispatch_attention_fn(*[x[:, own]] * 3, torch.ones(2, 1, 11, 11), **parallel)


def test_context_parallelism_on_two_ranks():
    with contextlib.closing(World(2)) as world:
        world.run(2, run_in_parallel)
