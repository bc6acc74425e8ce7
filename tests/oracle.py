"""The plan's semantics as a plain PyTorch loop, with nothing from treadle in it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


def small_cnn():
    torch.manual_seed(1)
    layers = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3, momentum=0.3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)]
    return nn.Sequential(*layers).double()


def micro_batches(sizes, shape=(2, 4, 4), seed=0, dtype=torch.float64):
    """Each has its own offset, so that a wrong grouping changes the batch statistics."""
    generator = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randn(size, *shape, generator=generator, dtype=dtype) + index % 5 / 2,
            torch.randint(3, (size,), generator=generator),
        )
        for index, size in enumerate(sizes)
    ]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def plain_loop(model, optimizer, batches, *, replicas=1, accumulation=1, norm_group=1, scheduler=None, clip_norm=None):
    """Train in place, and return each micro-batch's loss."""
    losses = []
    for update in chunks(batches, replicas * accumulation):
        optimizer.zero_grad()
        samples = sum(len(x) for x, _ in update)
        for step in chunks(update, replicas):
            start, moved = copy.deepcopy(dict(model.named_buffers())), []
            for group in chunks(step, norm_group):
                model.load_state_dict(start, strict=False)
                output = model(torch.cat([x for x, _ in group]))
                each = F.cross_entropy(output, torch.cat([y for _, y in group]), reduction="none")
                (each.sum() / samples).backward()
                losses += [part.mean().item() for part in each.split([len(x) for x, _ in group])]
                moved.append(copy.deepcopy(dict(model.named_buffers())))
            mean = {name: sum(buffers[name] for buffers in moved) / len(moved) for name in start}
            model.load_state_dict(mean, strict=False)
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return losses


def assert_match(model, expected, tolerance=1e-9):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=tolerance, rtol=0, check_device=False)
