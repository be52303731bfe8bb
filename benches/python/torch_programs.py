"""PyTorch programs. Each yields a result after every step."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional


def _encoder(width: int, depth: int) -> Any:
    layers = (
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
        for _ in range(depth)
    )
    return nn.Sequential(*layers)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> Any:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


def _mobile_net() -> Any:
    """Depthwise separable convolutions, as in MobileNet."""
    layers, width = [_convolution(3, 32, 3, 2)], 32
    for outputs, stride in [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2)]:
        layers += [_convolution(width, width, 3, stride, width), _convolution(width, outputs, 1)]
        width = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 100))


def _start() -> random.Random:
    torch.manual_seed(0)
    return random.Random(0)


def train_text() -> Iterator[object]:
    """A transformer language model under AdamW, on batches of varying length."""
    shapes, words = _start(), 12_000
    model = nn.Sequential(nn.Embedding(words, 128), _encoder(128, 2), nn.Linear(128, words))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(8):
        tokens = torch.randint(words, (8, shapes.randint(32, 128)))
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def train_images() -> Iterator[object]:
    """A convolutional classifier under SGD, at a fixed shape."""
    _start()
    model = _mobile_net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for _ in range(8):
        loss = functional.cross_entropy(
            model(torch.randn(16, 3, 96, 96)), torch.randint(100, (16,))
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def infer_text() -> Iterator[object]:
    """A BERT-style encoder, at varying batch sizes and lengths."""
    shapes = _start()
    model = nn.Sequential(nn.Embedding(30_000, 256), _encoder(256, 2)).eval()
    for _ in range(16):
        tokens = torch.randint(30_000, (shapes.randint(1, 12), shapes.randint(16, 512)))
        with torch.inference_mode():
            embeddings = model(tokens).mean(1)
        yield embeddings.tolist()


def infer_images() -> Iterator[object]:
    """The classifier, at varying batch sizes and resolutions."""
    shapes = _start()
    model = _mobile_net().eval()
    for _ in range(16):
        shape = shapes.randint(1, 6), 3, shapes.randint(160, 512), shapes.randint(160, 512)
        with torch.inference_mode():
            scores = model(torch.randn(shape))
        yield scores.tolist()
