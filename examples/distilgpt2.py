"""Profile fine-tuning of distilgpt2. Needs `transformers`, and downloads the model from Hugging Face."""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lt_modprof import ModuleProfiler

MODEL = "distilbert/distilgpt2"
TEXT = "A profiler shows where the time of a training step goes, module by module. " * 60


class FineTuner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.gpt = AutoModelForCausalLM.from_pretrained(MODEL).train()

    def training_step(self, tokens):
        return self.gpt(input_ids=tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logdir", default="runs/distilgpt2")
    options = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[0]
    profiler = ModuleProfiler(wait=1, warmup=1, active=2)
    trainer = lightning.Trainer(
        callbacks=[profiler],
        default_root_dir=options.logdir,
        max_steps=5,
        devices=1,
        enable_checkpointing=False,
    )
    trainer.fit(FineTuner(), DataLoader(tokens.unfold(0, 64, 64), batch_size=2))
    share = profiler.last_profile.phases.attributed_share
    print(f"\n{share:.1%} of forward and backward is attributed to a module")


if __name__ == "__main__":
    main()
