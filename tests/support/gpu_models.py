"""Models whose modules all take different times on a GPU. Each is fed `pinned_loader`'s batches."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import Model

HIDDEN = 256


class Tokens(nn.Module):
    """Makes a batch of token ids on the GPU, of each length in turn."""

    def __init__(self, lengths=(64,)):
        super().__init__()
        self.lengths, self.calls = lengths, 0

    def forward(self, batch):
        self.calls += 1
        length = self.lengths[self.calls % len(self.lengths)]
        return torch.zeros(8, length, dtype=torch.long, device=batch.device)


class Layer(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.norm = nn.LayerNorm(HIDDEN)
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN)
        self.mlp = nn.Sequential(nn.Linear(HIDDEN, 4 * HIDDEN), nn.GELU(), nn.Linear(4 * HIDDEN, HIDDEN))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + (q @ k.mT).softmax(-1) @ v
        if self.reentrant is None:
            return x + self.mlp(x)
        return x + checkpoint(self.mlp, x, use_reentrant=self.reentrant)


class OnSideStream(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(HIDDEN, HIDDEN), Layer()
        self.stream = torch.cuda.Stream()

    def forward(self, x):
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            aside = self.side(x)
        x = self.main(x)
        torch.cuda.current_stream().wait_stream(self.stream)
        return x + aside


def transformer(*layers, lengths=(64,), tied=False):
    embedding, head = nn.Embedding(500, HIDDEN), nn.Linear(HIDDEN, 500, bias=False)
    if tied:
        head.weight = embedding.weight
    return Model(
        nn.Sequential(Tokens(lengths), embedding, nn.Sequential(*layers or (Layer(), Layer())), head)
    )


class Images(nn.Module):
    def forward(self, batch):
        return torch.ones(16, 3, 32, 32, device=batch.device)


def convolutional():
    def stage(inputs, outputs):
        layers = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
        return nn.Sequential(*layers, nn.MaxPool2d(2))

    return Model(nn.Sequential(Images(), stage(3, 32), stage(32, 64), nn.Flatten(), nn.Linear(4096, 10)))
