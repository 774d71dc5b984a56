"""Datasets for DataLoader workers. Kept apart, so that a spawned worker need not import Lightning."""

import os
import random
import time

import torch
from torch.profiler import record_function
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def sample(seconds):
    with record_function("decode"):
        time.sleep(seconds)
        return torch.rand(8) + random.random() + float(os.environ.get("TEST_OFFSET", 0))


class Items(Dataset):
    def __init__(self, length=24, seconds=0.002):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return sample(self.seconds)


class Samples(IterableDataset):
    def __iter__(self):
        return (sample(0.002) for _ in range(24 // get_worker_info().num_workers))


class Chatty(Items):
    @record_function("as a decorator")
    def __getitem__(self, index):
        for _ in range(3000):
            with record_function("tiny"):
                pass
        return torch.ones(8)


class Growth(Items):
    """Runs many operators, and returns by how many MB the worker grew meanwhile."""

    def __getitem__(self, index):
        def resident_mb():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

        def growth_mb():
            value, before = torch.zeros(1), resident_mb()
            for _ in range(100_000):
                value.add_(1)
            return resident_mb() - before

        # Collecting events grows it in every round. A new process also maps pages in, but only once.
        return min(growth_mb() for _ in range(3))


def set_offset(worker):
    os.environ["TEST_OFFSET"] = str(10 + worker)
