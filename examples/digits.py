"""Trains one small network on handwritten digits three times, and plots the losses.

    python examples/digits.py digits.png

Most updates are smaller than half the gap between two bfloat16 values. Rounding to nearest drops
them, and training stalls. Stochastic rounding keeps them on average, and follows float32.
"""

import argparse

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import halftile.torch as htt

EPOCHS, BATCH, LEARNING_RATE = 60, 64, 1e-4
RUNS = {
    "float32": (torch.float32, torch.optim.AdamW),
    "bfloat16, nearest": (torch.bfloat16, torch.optim.AdamW),
    "bfloat16, stochastic": (torch.bfloat16, htt.optim.AdamW),
}


def train(dtype: torch.dtype, optimizer_class: type[torch.optim.AdamW]) -> list[float]:
    """The loss over all the digits, after each epoch."""
    pixels, digits = map(torch.from_numpy, load_digits(return_X_y=True))
    images = (pixels / 16).to(dtype)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = htt.accelerate(model.to(dtype))
    optimizer = optimizer_class(model.parameters(), lr=LEARNING_RATE)

    def loss_on(rows: torch.Tensor | slice) -> torch.Tensor:
        return nn.functional.cross_entropy(model(images[rows]).float(), digits[rows])

    losses = []
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            loss_on(rows).backward()
            optimizer.step()
        losses.append(loss_on(slice(None)).item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Plots the loss in float32 and in bfloat16.")
    parser.add_argument("plot", nargs="?", default="digits.png", help="the image to write")
    plot = parser.parse_args().plot

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="epoch", ylabel="training loss")
    for (name, run), style in zip(RUNS.items(), ("-", "-", "--")):
        losses = train(*run)
        axes.plot(range(1, EPOCHS + 1), losses, style, label=name)
        print(f"{name}: final loss {losses[-1]:.3f}")
    axes.legend()
    figure.savefig(plot)
    print(f"wrote {plot}")


if __name__ == "__main__":
    main()
