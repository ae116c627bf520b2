"""Trains the two example models, in about a second each."""

from __future__ import annotations

import math
from pathlib import Path

import torch

from handlers.language import FEATURES, LANGUAGES, letter_pairs

_SENTENCES = {
    "English": "the weather is cold this morning|we walked through the old town with our friends|"
    "would you like something to drink|she knows what they were thinking about|the children are playing in the yard",
    "French": "il fait très froid ce matin|nous avons traversé la vieille ville avec nos amis|"
    "voulez-vous quelque chose à boire|elle sait à quoi ils pensaient|les enfants jouent dans la cour",
    "German": "das Wetter ist heute Morgen kalt|wir sind mit unseren Freunden durch die Altstadt gegangen|"
    "möchten Sie etwas zu trinken|sie weiß, woran wir gedacht haben|die Kinder spielen auf dem Hof",
}


def save_language_model(path: Path) -> None:
    """As TorchScript, which is what BaseHandler loads."""
    torch.manual_seed(0)
    examples = [(text, index) for index, name in enumerate(LANGUAGES) for text in _SENTENCES[name].split("|")]
    features = torch.stack([letter_pairs(text) for text, _ in examples])
    model = _fitted(torch.nn.Linear(FEATURES, len(LANGUAGES)), features, torch.tensor([index for _, index in examples]))
    torch.jit.save(torch.jit.script(model), path)


def spiral_points(arms: torch.Tensor, radii: torch.Tensor) -> torch.Tensor:
    angles = arms * (2 * math.pi / 3) + 4 * radii
    return torch.stack([radii * angles.cos(), radii * angles.sin()], dim=1)


def save_spiral_model(path: Path) -> None:
    """As a `torch.export` program with a dynamic batch axis."""
    torch.manual_seed(0)
    arms = torch.arange(600) % 3
    points = spiral_points(arms, 0.1 + 0.9 * torch.rand(600)) + 0.02 * torch.randn(600, 2)
    network = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
    batch = torch.export.Dim("batch")
    program = torch.export.export(_fitted(network, points, arms), (points[:2].clone(),), dynamic_shapes=({0: batch},))
    torch.export.save(program, path)


def _fitted(model: torch.nn.Module, features: torch.Tensor, labels: torch.Tensor) -> torch.nn.Module:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(200):
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(model(features), labels))
        optimizer.step()
    return model.eval()
