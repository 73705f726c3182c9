"""Networks with the shapes of ResNet-50 and BERT-base, which train on one random batch that stays on the device."""

import lightning as L
import torch
from torch import Tensor, nn

from benchmarks.gpu.machine import Machine

_ROOMY = 11e9  # Bytes. A smaller card gets half the batch.


class Timed(L.LightningModule):
    _ddp_params_and_buffers_to_ignore = ("inputs", "labels")  # Or each synchronous step would broadcast the batch.

    def __init__(self, layers: nn.Module, inputs: Tensor) -> None:
        super().__init__()
        self.layers, self.batch_size = layers, len(inputs)
        self.register_buffer("inputs", inputs, persistent=False)
        self.register_buffer("labels", torch.randint(2, (len(inputs),)), persistent=False)

    def training_step(self, _: object = None) -> Tensor:
        return nn.functional.cross_entropy(self.layers(self.inputs), self.labels)


class ResNet(Timed):
    def __init__(self, machine: Machine) -> None:
        width, depths, side = (4, (1, 1, 1, 1), 32) if machine.toy else (64, (3, 4, 6, 3), 224)
        layers, channels = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
        for stage, depth in enumerate(depths):
            for index in range(depth):
                layers.append(_Bottleneck(channels, width << stage, stride=2 if stage and not index else 1))
                channels = 4 * width << stage
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
        super().__init__(nn.Sequential(*layers), torch.randn(_batch(machine, 64), 3, side, side))
        self.to(memory_format=torch.channels_last)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9)


class Bert(Timed):
    def __init__(self, machine: Machine) -> None:
        words, width, depth, length = (100, 24, 1, 8) if machine.toy else (30_522, 768, 12, 256)
        layers = [_Embeddings(words, width)]
        layers += [
            nn.TransformerEncoderLayer(width, 12, 4 * width, 0.1, "gelu", batch_first=True) for _ in range(depth)
        ]
        layers += [_Pooler(width), nn.Linear(width, 2)]
        super().__init__(nn.Sequential(*layers), torch.randint(words, (_batch(machine, 32), length)))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


MODELS = {"ResNet-50": ResNet, "BERT-base": Bert}


def _batch(machine: Machine, usual: int) -> int:
    if machine.toy:
        return 4
    sizes = [torch.cuda.get_device_properties(index).total_memory for index in range(machine.cards)]
    return usual if all(size > _ROOMY for size in sizes) else usual // 2


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(_convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            _convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return (self.body(features) + self.shortcut(features)).relu_()


class _Embeddings(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.words, self.norm = nn.Embedding(words, width), nn.LayerNorm(width)
        self.positions = nn.Parameter(0.02 * torch.randn(512, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.words(tokens) + self.positions[: tokens.shape[1]])


class _Pooler(nn.Linear):
    def __init__(self, width: int) -> None:
        super().__init__(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens[:, 0]).tanh()
