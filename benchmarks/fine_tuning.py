"""Pretrained networks to fine-tune. They need `pip install transformers`, and download their weights.

MiniLM learns which of WordNet's 26 kinds of noun a definition describes. ResNet-18 learns Fashion-MNIST.
"""

from collections import OrderedDict
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.workloads import Classifier, Standardize, Workload, on_fashion_mnist

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "timm/resnet18.a1_in1k"
_TOKENS, _TRAIN, _TEST = 16, 4096, 2000
_FIRST_KIND, _KINDS = 3, 26


class _Classifier(nn.Module):
    """The embeddings stay frozen, which halves the work of the optimizer."""

    def __init__(self, weights: dict[str, Tensor], encoder: partial[nn.Module]) -> None:
        super().__init__()
        self.encoder, self.head = encoder(), nn.Linear(384, _KINDS)
        self.encoder.load_state_dict(weights)
        self.encoder.embeddings.requires_grad_(False)

    def logits(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(tokens, attention_mask=tokens > 0).last_hidden_state[:, 0])

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.logits(tokens), labels)

    def correct(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return self.logits(tokens).argmax(1) == labels


def minilm_workload(wordnet: Path) -> Workload:
    import transformers

    lines = [line for line in (wordnet / "data.noun").read_text(encoding="latin-1").splitlines() if line[0] != " "]
    order = torch.randperm(len(lines), generator=torch.Generator().manual_seed(0))
    lines = [lines[index] for index in order[: _TRAIN + _TEST]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = [line.partition("| ")[2] for line in lines]
    tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=_TOKENS, return_tensors="pt").input_ids
    data = TensorDataset(tokens, torch.tensor([int(line.split()[1]) - _FIRST_KIND for line in lines]))
    pretrained = transformers.BertModel.from_pretrained(MODEL, add_pooling_layer=False)
    encoder = partial(transformers.BertModel, pretrained.config, add_pooling_layer=False)
    build = partial(_Classifier, pretrained.state_dict(), encoder)
    return Workload(build, TensorDataset(*data[:_TRAIN]), TensorDataset(*data[_TRAIN:]), 16, "adam", 2e-4)


class _Residual(nn.Module):
    """The layers have the names that the pretrained weights have."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())

    def forward(self, images: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(images)).relu())) + self.downsample(images)).relu()


def _resnet(weights: dict[str, Tensor]) -> Classifier:
    stem = {"conv1": nn.Conv2d(1, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "relu": nn.ReLU()}
    body = nn.Sequential(OrderedDict(stem, pool=nn.MaxPool2d(3, 2, 1)))
    for number, (inputs, outputs) in enumerate(pairwise((64, 64, 128, 256, 512)), 1):
        body.add_module(f"layer{number}", nn.Sequential(_Residual(inputs, outputs), _Residual(outputs, outputs)))
    body.load_state_dict(weights)
    for layer in body.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.3  # Or ImageNet's statistics would outlast so short a run.
    return Classifier(Standardize(), body, nn.Flatten(), nn.Linear(512, 10))


def resnet_workload(fashion_mnist: Path | None) -> Workload:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download(RESNET, "model.safetensors"))
    del weights["fc.weight"], weights["fc.bias"]
    weights["conv1.weight"] = weights["conv1.weight"].sum(1, keepdim=True)  # For grey images.
    return on_fashion_mnist(fashion_mnist, partial(_resnet, weights), "momentum", 0.03).cut(4096)
