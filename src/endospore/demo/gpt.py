"""A character-level GPT, small enough to learn something in seconds on one core."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 32


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.before_attention(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(self.before_mlp(x))
        return result


class GPT(nn.Module):
    def __init__(self, vocabulary: int, *, width: int = 96, depth: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.characters, self.places = nn.Embedding(vocabulary, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(nn.Dropout(0.02), *(TransformerBlock(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))
        for embedding in (self.characters, self.places):
            nn.init.normal_(embedding.weight, std=0.2)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the logits of the character after each of `tokens`."""
        logits: Tensor = self.head(
            self.blocks(self.characters(tokens) + self.places.weight[: tokens.shape[1]])
        )
        return logits

    @torch.no_grad()
    def write(self, start: list[int], length: int, temperature: float = 0.6) -> list[int]:
        tokens = list(start)
        for _ in range(length):
            logits = self(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
            tokens.append(int(torch.multinomial(functional.softmax(logits / temperature, -1), 1)))
        return tokens
