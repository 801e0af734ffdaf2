"""The Vision Transformer for faces (An et al., 2022), under the parameter names of `arcface_torch`."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from facemill.networks.module_files import Spec

PATCH = 9
HEADS = 8
MASKED = 0.1  # the share of an image's tokens that a training step leaves out


class Patches(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, PATCH, PATCH)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        queries, keys, values = (
            each.transpose(1, 2) for each in self.qkv(tokens).unflatten(2, (3, HEADS, -1)).unbind(2)
        )
        if queries.is_cuda or (self.training and queries.dtype == torch.float32):
            mixed = functional.scaled_dot_product_attention(queries, keys, values)
        else:  # a CPU's fused kernel takes five times as long in bf16, and in fp32 rounds otherwise than arcface_torch
            mixed = (queries @ keys.transpose(2, 3) * queries.shape[3] ** -0.5).softmax(3) @ values
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Perceptron(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(functional.relu6(self.fc1(tokens)))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn, self.mlp = Attention(width), Perceptron(width)

    def forward(self, tokens: Tensor, factors: Tensor | None = None) -> Tensor:
        """`factors` is drop-path's, for each of the two branches and each image. So all blocks compile to one code."""
        for index, (norm, branch) in enumerate(((self.norm1, self.attn), (self.norm2, self.mlp))):
            change = branch(norm(tokens))
            tokens = tokens + (change if factors is None else change * factors[index].to(change.dtype))
        return tokens


class VisionTransformer(nn.Module):
    """With `recompute`, the backward pass runs each block again, so that training keeps only the blocks' inputs."""

    def __init__(self, spec: Spec, width: int, depth: int, recompute: bool = False) -> None:
        super().__init__()
        tokens = (spec.image_size[0] // PATCH) * (spec.image_size[1] // PATCH)
        self.recompute, self.drop_path, self.dropout = recompute, spec.drop_path, spec.dropout
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, tokens, width))
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.patch_embed = Patches(width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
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

    def _encode_masked(self, tokens: Tensor) -> Tensor:
        """Only a random part of each image's tokens goes through the blocks. `mask_token` fills the gaps."""
        images, count, width = tokens.shape
        order = torch.rand(images, count, 1, device=tokens.device).argsort(1)
        places = order[:, : int(count * (1 - MASKED))].expand(-1, -1, width)
        kept = tokens.gather(1, places)
        for block, factors in zip(self.blocks, self._drop_path_factors(images, tokens.device), strict=True):
            if self.recompute:
                kept = checkpoint(block, kept, factors, use_reentrant=False, preserve_rng_state=False)
            else:
                kept = block(kept, factors)
        return self.mask_token.expand(images, count, width).scatter(1, places, self.norm(kept))

    def _encode(self, tokens: Tensor) -> Tensor:
        for block in self.blocks:
            tokens = block(tokens)
        return self.norm(tokens)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patch_embed(images) + self.pos_embed
        encoded = self._encode_masked(tokens) if self.training else self._encode(tokens)
        with torch.autocast(images.device.type, enabled=False):  # the embedding is worth full precision
            return self.feature(functional.dropout(encoded.flatten(1).float(), self.dropout, self.training))
