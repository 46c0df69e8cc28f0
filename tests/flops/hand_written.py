"""A GPT that has no config."""

import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)
        self.up, self.down = nn.Linear(64, 512), nn.Linear(256, 64)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=self.dropout)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.glu(self.up(x)))


class GPT(nn.Module):
    """Model T, written by hand."""

    def __init__(self, call=lambda block, x: block(x), dropout=0.0):
        super().__init__()
        self.call = call
        self.table, self.head = nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False)
        self.head.weight = self.table.weight
        self.blocks = nn.ModuleList([Block(dropout), Block(dropout)])

    def forward(self, ids, targets=None):
        x = self.table(ids)
        for block in self.blocks:
            x = self.call(block, x)
        logits = self.head(x)
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())
