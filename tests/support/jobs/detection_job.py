"""In OpenPCDet's style: DDP under torchrun, dicts for batches, and the loss computed inside the model."""

import tempfile

import torch
from job_parts import DEVICE, RANK, WIDTH, mlp, print_fingerprint, write_ledger
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler


class Stage(nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.layers = mlp(*widths)

    def forward(self, batch):
        return batch | {"points": self.layers(batch["points"])}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.dense_head = Stage(4, 4 * WIDTH, WIDTH), Stage(WIDTH, 2 * WIDTH, 7)
        self.module_list = [self.backbone, self.dense_head]

    def forward(self, batch):
        for module in self.module_list:
            batch = module(batch)
        return {"loss": (batch["points"] - batch["boxes"]).square().mean()}


def on_device(batch):
    return {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}


def main():
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    distributed.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    scenes = [{"points": torch.rand(512, 4), "boxes": torch.rand(512, 7), "frame": "a"} for _ in range(48)]
    loader = DataLoader(scenes, batch_size=2, sampler=DistributedSampler(scenes))
    detector = Detector().to(DEVICE)
    layer_group = nn.Sequential(*(each for each in detector.modules() if not list(each.children())))
    optimizer = torch.optim.Adam(layer_group.parameters())
    model = nn.parallel.DistributedDataParallel(detector)
    for _ in range(2):
        batches = iter(loader)
        for _ in range(len(loader)):
            batch = on_device(next(batches))
            model.train()
            optimizer.zero_grad()
            model(batch)["loss"].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 10)
            optimizer.step()
        if RANK == 0:
            with tempfile.TemporaryFile() as file:
                torch.save(detector.state_dict(), file)
    print_fingerprint(model)
    distributed.destroy_process_group()
    alone = Detector().to(DEVICE)
    write_ledger({"model": alone}, lambda: alone(batch)["loss"].backward())


if __name__ == "__main__":
    main()
