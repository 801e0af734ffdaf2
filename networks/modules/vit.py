"""The Vision Transformer for faces (An et al., 2022), under the parameter names of `arcface_torch`."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from facemill.networks.module_files import Spec
from facemill.networks.vits import VitShape

MASKED = 0.1  # the share of an image's tokens that a training step leaves out


class Patches(nn.Module):
    def __init__(self, width: int, patch: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, patch, patch)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        queries, keys, values = (
            each.transpose(1, 2) for each in self.qkv(tokens).unflatten(2, (3, self.heads, -1)).unbind(2)
        )
        if queries.is_cuda or (self.training and queries.dtype == torch.float32):
            mixed = functional.scaled_dot_product_attention(queries, keys, values)
        else:  # a CPU's fused kernel takes five times as long in bf16, and in fp32 rounds otherwise than arcface_torch
            mixed = (queries @ keys.transpose(2, 3) * queries.shape[3] ** -0.5).softmax(3) @ values
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Perceptron(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, inner)
        self.fc2 = nn.Linear(inner, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(functional.relu6(self.fc1(tokens)))


class Block(nn.Module):
    def __init__(self, shape: VitShape) -> None:
        super().__init__()
        width = shape.width
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn, self.mlp = Attention(width, shape.heads), Perceptron(width, shape.widening * width)

    def forward(self, tokens: Tensor, factors: Tensor | None = None) -> Tensor:
        """`factors` is drop-path's, for each of the two branches and each image. So all blocks compile to one code."""
        for index, (norm, branch) in enumerate(((self.norm1, self.attn), (self.norm2, self.mlp))):
            change = branch(norm(tokens))
            tokens = tokens + (change if factors is None else change * factors[index].to(change.dtype))
        return tokens


class VisionTransformer(nn.Module):
    def __init__(self, spec: Spec, shape: VitShape) -> None:
        super().__init__()
        width = shape.width
        tokens = (spec.image_size[0] // shape.patch) * (spec.image_size[1] // shape.patch)
        self.recompute, self.drop_path, self.dropout = shape.recompute, spec.drop_path, spec.dropout
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, tokens, width))
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width)) if shape.masked else None
        self.patch_embed = Patches(width, shape.patch)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(width)
        self.feature = nn.Sequential(
            nn.Linear(tokens * width, width, bias=False),
            nn.BatchNorm1d(width, eps=2e-5),
            nn.Linear(width, spec.embedding_size, bias=False),
            nn.BatchNorm1d(spec.embedding_size, eps=2e-5),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def _drop_path_factors(self, images: int, device: torch.device) -> Tensor:
        """Blocks x branches x images x 1 x 1: 0 for a dropped branch, and else what keeps the mean."""
        kept = 1 - torch.linspace(0, self.drop_path, len(self.blocks), device=device).view(-1, 1, 1, 1, 1)
        return (torch.rand(len(self.blocks), 2, images, 1, 1, device=device) < kept) / kept

    def _encode(self, tokens: Tensor) -> Tensor:
        factors = self._drop_path_factors(len(tokens), tokens.device) if self.training else [None] * len(self.blocks)
        for block, own in zip(self.blocks, factors, strict=True):
            if self.recompute and self.training:
                tokens = checkpoint(block, tokens, own, use_reentrant=False, preserve_rng_state=False)
            else:
                tokens = block(tokens, own)
        return self.norm(tokens)

    def _encode_masked(self, tokens: Tensor, filling: Tensor) -> Tensor:
        """Only a random part of each image's tokens goes through the blocks."""
        images, count, width = tokens.shape
        order = torch.rand(images, count, 1, device=tokens.device).argsort(1)
        places = order[:, : int(count * (1 - MASKED))].expand(-1, -1, width)
        return filling.expand(images, count, width).scatter(1, places, self._encode(tokens.gather(1, places)))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patch_embed(images) + self.pos_embed
        if self.training and self.mask_token is not None:
            encoded = self._encode_masked(tokens, self.mask_token)
        else:
            encoded = self._encode(tokens)
        with torch.autocast(images.device.type, enabled=False):  # the embedding is worth full precision
            return self.feature(functional.dropout(encoded.flatten(1).float(), self.dropout, self.training))
