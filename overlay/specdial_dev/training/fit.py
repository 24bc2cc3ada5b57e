"""The training loop. It saves its state as it goes, and continues from there."""

import math
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from specdial_dev.training.answers import Sample
from specdial_dev.training.model import Draft

BATCH, SAVE_EVERY, MATRIX_RATE, NORM_RATE = 8, 50, 0.008, 0.004


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum. torch's own works in bfloat16, which most CPUs emulate slowly."""

    def __init__(self, matrices: Iterable[torch.Tensor]) -> None:
        super().__init__(matrices, {"lr": MATRIX_RATE})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            x = weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9)
            tall = x.shape[0] > x.shape[1]
            x = (x.T if tall else x) / (x.norm() + 1e-7)
            for _ in range(5):  # Newton-Schulz
                gram = x @ x.T
                x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
            weight.mul_(1 - 0.1 * group["lr"]).sub_(x.T if tall else x, alpha=group["lr"])


def save(value: Any, path: Path) -> None:
    """A kill leaves the old file or the new one."""
    partial = path.with_suffix(".partial")
    torch.save(value, partial)
    partial.replace(path)


def new_draft(target: Any, samples: list[Sample], vocabulary_size: int) -> Draft:
    size = target.config.vocab_size
    counts = torch.cat([sample["tokens"] for sample in samples]).bincount(minlength=size)
    # Ties go to low ids, which BPE gives to common tokens.
    vocabulary = counts.argsort(descending=True, stable=True)[:vocabulary_size].sort().values
    # Tapped layers differ a hundredfold in scale. The scale is folded into fc on export.
    taps = torch.cat([sample["taps"][sample["prompt_length"] :] for sample in samples[::8]])
    torch.manual_seed(0)
    return Draft(target, vocabulary, taps.float().square().mean(0).rsqrt())


def fit(draft: Draft, samples: list[Sample], epochs: int, state_file: Path) -> None:
    optimizers = [
        Muon(p for p in draft.parameters() if p.ndim == 2),
        torch.optim.Adam((p for p in draft.parameters() if p.ndim == 1), NORM_RATE),
    ]
    parts: list[Any] = [draft, *optimizers]
    done = 0
    if state_file.exists():
        done, states = torch.load(state_file)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    order = [
        s for epoch in range(epochs) for s in random.Random(epoch).sample(samples, len(samples))
    ]
    total = math.ceil(len(order) / BATCH)
    for update in range(done, total):
        progress = update / total
        scale = min(1, (update + 1) / 10, (1 - progress) / 0.6)
        steps = 1 if progress < 0.3 else 3  # unrolling is wasted on a draft that knows nothing
        batch = [draft(sample, steps) for sample in order[update * BATCH : (update + 1) * BATCH]]
        losses = [0.7**step * loss for result in batch for step, (loss, _) in enumerate(result)]
        torch.stack(losses).sum().backward()
        torch.nn.utils.clip_grad_norm_(draft.parameters(), 1.0)
        for optimizer, rate in zip(optimizers, (MATRIX_RATE, NORM_RATE), strict=True):
            optimizer.param_groups[0]["lr"] = rate * scale
            optimizer.step()
            optimizer.zero_grad()
        if (update + 1) % SAVE_EVERY == 0 or update + 1 == total:
            save((update + 1, [part.state_dict() for part in parts]), state_file)
            agreement = sum(result[0][1] for result in batch) / len(batch)
            print(f"update {update + 1}/{total}: first-step agreement {agreement:.2f}", flush=True)
