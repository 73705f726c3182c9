"""Recognises a target network or an EMA that is updated only now and then.

Its updates look like jumps. But a slow worker's update is no repeat of a fast one's from the same step, since the
trained weights have moved on. So such a tensor is mixed, as one that changes in every step is.
"""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from lightning_hogwild.core.edits.jump import outline
from lightning_hogwild.core.edits.tracked import Tracked

_LEAST_COSINE = 0.8


def find_followers(edited: Iterable[Tracked], everything: Iterable[Tracked]) -> list[Tracked]:
    """The untrained tensors whose change goes straight towards a trained tensor of their shape."""
    trained = [tensor for tensor in everything if tensor.is_optimized and tensor.fits]

    @cache
    def leaders(shape: tuple[int, ...]) -> list[Tensor]:
        return [outline(tensor.values) for tensor in trained if tensor.spec.shape == shape]

    def follows(tensor: Tracked) -> bool:
        before, after = outline(tensor.base), outline(tensor.values)
        if 2 * after.count_nonzero() < len(after):  # A mask that is pruned goes towards any small weights.
            return False
        ways = (leader - before for leader in leaders(tensor.spec.shape))
        return any(torch.cosine_similarity(after - before, way, 0, 1e-30) > _LEAST_COSINE for way in ways)

    return [t for t in edited if not t.is_optimized and t.spec.dtype.is_floating_point and follows(t)]
