"""A byte-level GPT, and text for it that every Python ships."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

LAYERS, WIDTH, HEADS, LENGTH, ROWS, VOCABULARY = 3, 192, 4, 128, 8, 256


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.query_key_value(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ByteGpt(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        blocks = [Block() for _ in range(LAYERS)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.body(self.bytes(text) + self.positions(torch.arange(text.shape[1], device=text.device)))


def language_reference(seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Endless random passages of Python's language reference, each with the bytes that follow."""
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8).long()
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(len(text) - LENGTH - 1, (ROWS, 1), generator=generator)
        rows = text[starts + torch.arange(LENGTH + 1)]
        yield rows[:, :-1], rows[:, 1:]
