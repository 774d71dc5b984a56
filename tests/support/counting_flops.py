"""A model with every kind of product, and torch's own count of its FLOPs."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from training import profile_steps, rows


class Attention(nn.Module):
    def forward(self, x):
        query = x.view(2, 2, -1, 8)
        return functional.scaled_dot_product_attention(
            query, query[:, :, :16], query[:, :, :16], is_causal=True
        )


class Products(nn.Module):
    def forward(self, x):
        return torch.baddbmm(x[:, :, :1], x, x.mT) @ x


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.strided = nn.Conv2d(3, 4, (3, 5), stride=2, padding=(1, 4), dilation=(1, 2))
        self.transposed = nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1)
        self.volume = nn.Conv3d(1, 2, 3, padding="same")
        self.line = nn.Conv1d(4, 4, 3, padding=1)
        self.fc = nn.Linear(256, 64)
        self.attention, self.products, self.norm = Attention(), Products(), nn.LayerNorm(8)

    def forward(self, image):
        x = self.volume(self.transposed(self.strided(image)).unsqueeze(1))
        x = self.attention(self.fc(self.line(x.reshape(2, 4, 256))))
        return self.norm(self.products(x.flatten(0, 1))).float().sum()


def both_counts(folder, device="cpu", dtype=torch.float32):
    """Our profile, and each child's FLOPs by us and by torch."""
    model, image = Everything().to(device, dtype), torch.ones(2, 3, 16, 16, device=device, dtype=dtype)
    with FlopCounterMode(display=False) as counter:
        model(image).backward()
    result = profile_steps(folder, model, lambda: model(image).backward(), with_flops=True)
    counts = counter.get_flop_counts()
    theirs = {name: sum(counts.get(f"Everything.{name}", {}).values()) for name, _ in model.named_children()}
    return result, {name: rows(result)[name].flops or 0 for name in theirs}, theirs
