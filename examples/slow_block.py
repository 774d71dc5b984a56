"""A transformer with one slow block, and its fix (docs/start.md). Downloads nothing.

python examples/slow_block.py            # writes runs/slow
python examples/slow_block.py --fixed    # writes runs/fixed
"""

import argparse

import lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from lt_modprof import ModuleProfiler

VOCABULARY, LENGTH, WIDTH, HEADS, BLOCKS = 100, 64, 64, 4, 4


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True)
                for _ in range(BLOCKS)
            )
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def training_step(self, tokens):
        scores = self.head(self.blocks(self.embed(tokens)))
        return functional.cross_entropy(scores.flatten(0, 1), tokens.flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def note_percentiles(module, inputs, output):
    """Once added to find out why the loss diverged, and then forgotten."""
    module.percentiles = {share: output.detach().quantile(share) for share in (0.01, 0.5, 0.99)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fixed", action="store_true", help="train without the debugging hook")
    options = parser.parse_args()

    model = Tagger()
    if not options.fixed:
        model.blocks[-1].linear1.register_forward_hook(note_percentiles)
    trainer = lightning.Trainer(
        # `diff` sees one window of each run, and a CPU's times are noisy, so record more than three steps.
        callbacks=[ModuleProfiler("runs/fixed" if options.fixed else "runs/slow", active=10, top_k=4)],
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(torch.randint(VOCABULARY, (24 * 8, LENGTH)), batch_size=8))


if __name__ == "__main__":
    main()
