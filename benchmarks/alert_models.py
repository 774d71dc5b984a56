"""The models and batches of the alert benchmark, and ways to make one module slower."""

import random
import time
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

FEATURES = 64
LENGTH_SPREAD = 0.5  # of the log-normal lengths


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed = nn.Linear(FEATURES, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 5, enable_nested_tensor=False)
        self.head = nn.Linear(width, 8 * width)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x))).square().mean()


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.wide = nn.Conv1d(width, 2 * width, 5, padding=2)
        self.gate = nn.GLU(dim=1)
        self.mix = nn.Conv1d(width, width, 1)

    def forward(self, x):
        return x + self.mix(self.gate(self.wide(self.norm(x))))


class Convolutional(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem = nn.Conv1d(FEATURES, width, 7, padding=3)
        self.blocks = nn.Sequential(*(Residual(width) for _ in range(5)))
        self.head = nn.Linear(width, 6 * width)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x.transpose(1, 2))).transpose(1, 2)).square().mean()


class GatedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)
        self.act = nn.SiLU()
        self.down = nn.Linear(3 * width, width)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(self.act(self.gate(y)) * self.up(y))


class Stack(nn.Module):
    def __init__(self, block, depth, width):
        super().__init__()
        self.embed = nn.Linear(FEATURES, width)
        self.blocks = nn.Sequential(*(block(width) for _ in range(depth)))
        self.head = nn.Linear(width, 6 * width)

    def forward(self, x):
        return self.head(self.blocks(self.embed(x))).square().mean()


class DecoderBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.act, self.fc2 = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.fc2(self.act(self.fc1(self.norm2(x))))


class Bottleneck(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.expand, self.project = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm, self.act, self.mix = nn.LayerNorm(4 * width), nn.Tanh(), nn.Linear(width, width)

    def forward(self, x):
        return x + self.mix(self.project(self.act(self.norm(self.expand(x)))))


class Highway(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.widen, self.narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.act, self.gate, self.norm = nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(torch.lerp(x, self.narrow(self.act(self.widen(x))), self.gate(x).sigmoid()))


class Retrieval(nn.Module):
    """Attends to its own input and to a learned memory."""

    def __init__(self, width):
        super().__init__()
        self.query, self.value = nn.Linear(width, width), nn.Linear(width, width)
        self.keys, self.memory = nn.Linear(width, 5 * width), nn.Linear(5 * width, width)
        self.softmax = nn.Softmax(dim=2)

    def forward(self, x):
        x = x + self.softmax(self.query(x) @ x.transpose(1, 2) / x.size(2)) @ self.value(x)
        return x + self.memory(self.softmax(self.keys(x)))


MODELS = {
    "transformer": Encoder,
    "convolutional": Convolutional,
    "gated": partial(Stack, GatedBlock, 6),
    "decoder": partial(Stack, DecoderBlock, 4),
    "bottleneck": partial(Stack, Bottleneck, 5),
    "highway": partial(Stack, Highway, 8),
    "retrieval": partial(Stack, Retrieval, 5),
}
HELD_OUT = ("highway", "retrieval")  # the method was tuned on the others
SIZES = {"cpu": (96, 3, 40), "cuda": (512, 32, 192)}  # width, batch size, typical length


class Batches(IterableDataset):
    def __init__(self, device, varying, seed):
        self.device, self.spread, self.random = device, LENGTH_SPREAD * varying, random.Random(seed)

    def __iter__(self):
        _, size, length = SIZES[self.device]
        while True:
            drawn = max(round(length * self.random.lognormvariate(0, self.spread)), 4)
            yield torch.randn(size, drawn, FEATURES, device=self.device)


def loader(device, varying, seed):
    return DataLoader(Batches(device, varying, seed), batch_size=None)


class _Mark(torch.autograd.Function):
    """Calls one function on the way forward and another on the way back."""

    @staticmethod
    def forward(ctx, x, on_forward, on_backward):
        ctx.on_backward = on_backward
        on_forward()
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        ctx.on_backward()
        return gradient, None, None


class Overrun:
    """Makes modules spin, in each phase, for a share of the CPU time that they have just taken."""

    def __init__(self, modules):
        self.factor = 1.0
        self.timed_ms = 0.0  # between the marks, in recorded steps
        self.timed_share = 1.0  # of the modules' time, which holds the marks too
        for module in modules:
            module.register_forward_pre_hook(lambda _, x: _Mark.apply(x[0], self._start, self._spin))
            module.register_forward_hook(lambda _, x, y: _Mark.apply(y, self._spin, self._start))

    def _start(self):
        self._began = time.thread_time()

    def _spin(self):
        now = time.thread_time()
        self.timed_ms += 1e3 * (now - self._began) * torch.autograd._profiler_enabled()
        until = now + (self.factor - 1) * (now - self._began) / self.timed_share
        while time.thread_time() < until:
            pass


class Kernel(nn.Module):
    """On the simulated GPU: one kernel in each phase, whose time follows the length, with jitter."""

    def __init__(self, ms, power, noise):
        super().__init__()
        self.ms, self.power, self.noise, self.factor = ms, power, noise, 1.0

    def forward(self, x):
        ms = self.ms * self.factor * (0.2 + 0.8 * (x.size(1) / SIZES["cuda"][2]) ** self.power)
        forward, backward = (round(share * ms * self.noise() * 1e6) for share in (1 / 3, 2 / 3))
        return _Mark.apply(x, lambda: torch.cuda._sleep(forward), lambda: torch.cuda._sleep(backward))


class Kernels(nn.Module):
    """Flat, linear and quadratic modules. `target` holds 5% of a step of typical length."""

    def __init__(self, jitter, seed):
        super().__init__()
        self.random, self.jitter = random.Random(seed), jitter
        self.scale = nn.Parameter(torch.ones(()))
        times = [(2, 0), (3, 1), (4, 2), (3, 1), (4, 2), (3, 1)]
        self.others = nn.ModuleDict({f"m{n}": Kernel(*each, self._noise) for n, each in enumerate(times)})
        self.target = Kernel(1.0, 1, self._noise)

    def _noise(self):
        hiccup = 2 if self.random.random() < self.jitter.doubled else 1
        return self._pace * hiccup * self.random.lognormvariate(0, self.jitter.module_in_step)

    def forward(self, x):
        self._pace = self.random.lognormvariate(0, self.jitter.step)
        x = x * self.scale
        for module in (*self.others.values(), self.target):
            x = module(x)
        return x.mean()
