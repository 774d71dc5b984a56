"""An Accelerate loop with accumulation and a scheduler."""

import torch
from accelerate import Accelerator
from job_parts import WIDTH, mlp, print_fingerprint, write_ledger
from torch.utils.data import DataLoader

accelerator = Accelerator(gradient_accumulation_steps=2)
raw_model = mlp(WIDTH, 4 * WIDTH, 2 * WIDTH, 1)
optimizer = torch.optim.AdamW(raw_model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
loader = DataLoader(torch.rand(24 * 64, WIDTH), batch_size=64)
model, optimizer, scheduler, loader = accelerator.prepare(raw_model, optimizer, scheduler, loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
print_fingerprint(model)
write_ledger({"model": raw_model}, lambda: raw_model(batch).square().mean().backward(), accumulate=2)
