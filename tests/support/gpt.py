"""A GPT-style model, large enough that its matrix products outweigh the rest."""

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

WIDTH, HEAD_WIDTH, LENGTH, VOCABULARY = 1024, 64, 512, 4096


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        parts = self.qkv(x).split(WIDTH, -1)
        heads = [part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in parts]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.attn, self.ln2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.up, self.act, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.drop(self.down(self.act(self.up(self.ln2(x)))))


class GPT(nn.Module):
    def __init__(self, layers=2, checkpointed=()):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.ln, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.checkpointed = checkpointed

    def forward(self, tokens):
        x = self.embed(tokens)
        for index, block in enumerate(self.blocks):
            x = checkpoint(block, x, use_reentrant=False) if index in self.checkpointed else block(x)
        return self.head(self.ln(x))


class LanguageModel(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.net = GPT(**options).bfloat16()

    def training_step(self, tokens):
        return functional.cross_entropy(self.net(tokens).flatten(0, 1), tokens.flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def tokens(sizes=(8,) * 10):
    """One batch for each size."""
    batches = [torch.zeros(size, LENGTH, dtype=torch.long) for size in sizes]
    return DataLoader(batches, batch_size=None, pin_memory=torch.cuda.is_available())
