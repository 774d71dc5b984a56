"""Train a small transformer on made-up sequences, with ModuleProfiler on. Downloads nothing."""

import argparse

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from lt_modprof import ModuleProfiler

VOCABULARY, LENGTH, WIDTH, HEADS = 2000, 64, 128, 4


class Counting(Dataset):
    """Sequences that count upwards in random strides."""

    def __len__(self):
        return 320

    def __getitem__(self, index):
        with torch.profiler.record_function("make sequence"):
            return (index * 37 + torch.arange(LENGTH + 1) * (index % 7 + 1)) % VOCABULARY


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(WIDTH, 4 * WIDTH)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = Mlp()

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def training_step(self, tokens):
        x = self.embed(tokens[:, :-1])
        for layer in self.layers:
            x = layer(x)
        loss = functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logdir", default="runs")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument(
        "--details", action="store_true", help="also record shapes, stacks, memory and workers"
    )
    options = parser.parse_args()

    details = ("with_flops", "with_stack", "profile_memory", "dataloader_workers")
    trainer = lightning.Trainer(
        callbacks=[ModuleProfiler(**dict.fromkeys(details, options.details))],
        logger=lightning.pytorch.loggers.TensorBoardLogger(options.logdir, name="demo"),
        max_epochs=options.epochs,
        devices=1,
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(LanguageModel(), DataLoader(Counting(), batch_size=16, num_workers=1))


if __name__ == "__main__":
    main()
