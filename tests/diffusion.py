"""Small diffusers models, each with an example of its arguments."""

import torch


def dit():
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 3, "sample_size": 8}
    inputs = torch.randn(2, 4, 8, 8), torch.tensor([10, 10]), torch.tensor([1, 2])
    return diffusers.DiTTransformer2DModel(**sizes).eval(), inputs


def unet():
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    return model.eval(), (torch.randn(2, 4, 8, 8), torch.tensor([10, 10]), torch.randn(2, 5, 8))
