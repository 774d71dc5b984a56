"""For contenders that take turns: their order, a median, and how far that can be trusted."""

from importlib.util import find_spec
from math import comb
from statistics import median

import torch


def in_turn(names, round_number):
    """Each round begins with another, so that none always runs in the wake of the same one."""
    names = list(names)
    first = round_number % len(names)
    order = names[first:] + names[:first]
    return order[::-1] if round_number // len(names) % 2 else order


def interval(values):
    """Holds the true median 95 times in 100, whatever the distribution. Of under six values, the range."""
    ordered, count, left_out = sorted(values), len(values), 0
    while 2 * sum(comb(count, below) for below in range(left_out + 2)) <= 0.05 * 2**count:
        left_out += 1
    return ordered[left_out], ordered[-1 - left_out]


def with_interval(values, digits, unit):
    low, high = interval(values)
    return f"{median(values):.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f})"


def device_name(device):
    if device == "cpu":
        return "the CPU"
    return "the simulated GPU: the host's cost only" if find_spec("gpusim") else torch.cuda.get_device_name()
