"""Quantised weights, in the two forms that libraries give them. `make third-party` has the libraries' own."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tests.editing import LOOPS, Editing, train
from tests.processes import run_forked
from tests.support import Validating, error_of_fit, indices, trainer


class Wrapped(torch.Tensor):
    """As torchao's: it has no memory of its own, and supports few operations."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Wrapped(**inner)

    def __repr__(self):
        return "Wrapped"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Wrapped(args[0].codes, args[0].scale)
        assert op is torch.ops.aten._to_copy.default or op is torch.ops.aten.clone.default, f"{op} isn't supported"
        return op(*tree_map_only(Wrapped, lambda one: one.codes * one.scale, args), **kwargs or {})


class Packed(nn.Parameter):
    """As bitsandbytes' with a float `quant_storage`: the bits look like NaN, and the scale is an attribute."""

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_subclass(cls, codes.view(torch.float32), False)
        self.state = SimpleNamespace(scale=scale)
        return self

    codes = property(lambda self: self.data.view(torch.int8))
    scale = property(lambda self: self.state.scale)


KINDS = pytest.mark.parametrize("kind", [Wrapped, Packed])


def quantised(kind, size):
    weight = kind(torch.full((size,), -1, dtype=torch.int8), torch.ones(1))
    return weight if kind is Packed else nn.Parameter(weight, requires_grad=False)


class Quantised(Editing):
    def __init__(self, kind):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, 256))
        self.first, self.same_size, self.larger = (quantised(kind, size) for size in (8, 8, 16))

    def loss(self):
        return -self.weight[self.rank].sum()

    def at_meeting(self):
        self.notes.append((self.first.codes[0].item(), self.first.scale.item()))

    def state_dict(self, *_, **__):
        return {"weight": self.weight.detach()}


@pytest.mark.oldest
@KINDS
@LOOPS
def test_a_model_with_quantised_weights_trains(kind, loop):
    module = Quantised(kind)
    module.load_state_dict = lambda *_, **__: None
    for result in train(module, loop, 4, epochs=2):
        assert (result.weights["weight"] == 8).all()
        assert (result.notes, result.warnings) == ([(-1, 1)] * 2, [])


@KINDS
def test_an_optimizer_from_another_library_may_list_quantised_weights(kind):
    class Listing(Quantised):
        def make_optimizer(self):
            return type("Foreign", (torch.optim.SGD,), {"step": lambda self: torch.optim.SGD.step(self)})(
                self.parameters(), lr=1
            )

    assert (train(Listing(kind), "plain", 4)[0].weights["weight"] == 4).all()


@KINDS
def test_all_workers_start_from_rank_0s_codes_and_scales(kind):
    class Differing(Quantised):
        def make_optimizer(self):
            self.first.codes.fill_(3 + self.rank)
            self.first.scale.fill_(5 + self.rank)
            return super().make_optimizer()

    assert [result.notes for result in train(Differing(kind), "plain", 1)] == [[(3, 5)]] * 2


@KINDS
@pytest.mark.parametrize(("scales", "warns"), [((2, 2), False), ((1, 3), True), ((2, 3), True)], ids=str)
def test_rank_0s_change_inside_a_step_is_kept_and_one_that_is_undone_gets_a_warning(kind, scales, warns):
    class Changing(Quantised):
        def before_batch(self):
            self.first.scale.fill_(scales[self.rank])

    first, second = train(Changing(kind), "trainer", 1)  # In a plain loop, the newest weights would win.
    assert first.notes == second.notes == [(-1, scales[0])]
    assert ["changed 'first' in different ways" in warning for warning in first.warnings] == [True] * warns


@pytest.mark.parametrize("when", ["from the start", "inside a step"])
def test_training_a_subclass_that_cannot_be_merged_is_refused_by_name(when):
    class Training(Quantised):
        def before_batch(self):
            self.larger.requires_grad_()

    module = Training(Wrapped)
    module.larger.requires_grad_(when == "from the start")
    message = error_of_fit(module, indices(4))
    assert "'larger', a Wrapped" in message and "strategy='ddp'" in message


def test_a_subclass_with_ordinary_values_is_trained():
    class Tagged(nn.Parameter):
        pass

    module = Quantised(Packed)
    module.weight = Tagged(torch.zeros(2, 256))
    assert (train(module, "plain", 4)[0].weights["weight"] == 4).all()


@KINDS
def test_validation_starts_from_rank_0s_weights(kind):
    class Checking(Validating):
        def setup(self, stage):
            self.base = quantised(kind, 8)
            self.base.scale.fill_(1 + self.global_rank)
            self.table.weight.data.fill_(1 + self.global_rank)

        def validation_step(self, batch):
            self.log("total", self.base.scale.sum() + self.counts[0], sync_dist=True, batch_size=1)

        def state_dict(self):
            return {}

    assert run_forked(lambda: trainer().validate(Checking(), indices(2), verbose=False)) == [[{"total": 2}]]
