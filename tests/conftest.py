import gc
import itertools
import os
import warnings
from collections import Counter
from pathlib import Path

import lightning
import pytest
import torch
import torch._dynamo  # The first optimizer imports this, which would cost each forked worker seconds.

from lightning_hogwild.trainer.private.names import require_private_names
from tests import simulated_device, support


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """On the oldest versions, the last marked variant of each test stands for all of them."""
    if config.option.markexpr == "oldest":
        items[:] = {
            (item.path, item.originalname): item for item in items if item.get_closest_marker("oldest")
        }.values()
    for _, variants in itertools.groupby(items, lambda item: (item.parent, item.originalname)):
        _mark_repeats(
            [item for item in variants if not {"extra", "cuda"} & {mark.name for mark in item.iter_markers()}]
        )


def _mark_repeats(variants):
    """Of a test with several `parametrize`, each value of each stays. The other combinations are left to the sweep."""
    if not variants or len(list(variants[0].iter_markers("parametrize"))) < 2:
        return
    values = {item: set() for item in variants}
    for item, mark in itertools.product(variants, variants[0].iter_markers("parametrize")):
        names = mark.args[0].split(",") if isinstance(mark.args[0], str) else mark.args[0]
        values[item].add(repr([(name, item.callspec.params[name.strip()]) for name in names]))
    seen = Counter()
    while any(not seen[value] for own in values.values() for value in own):
        seen.update(values.pop(min(values, key=lambda item: sorted(seen[value] for value in values[item]))))
    for item in values:
        item.add_marker(pytest.mark.extra)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.device_count():  # This call leaves CUDA fit to fork.
        pytest.skip("needs a GPU")
    if item.get_closest_marker("simulated") and not simulated_device.IS_POSSIBLE:
        pytest.skip("this torch can't define a device in Python")


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    """Tests fork from this process, and OpenMP's threads don't survive a fork."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _quick_interpreters():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True, scope="session")
def _warm_caches(_one_thread):
    """Lightning looks up packages and classes on first use, which would be a third of each forked fit."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = support.trainer("auto", devices=1)
        trainer.validate(support.Validating(), support.indices(1), verbose=False)
        require_private_names(support.trainer("ddp_spawn"))
    gc.collect()


@pytest.fixture
def has_clock_validation():
    """Whether `val_check_interval` takes a time."""
    return tuple(map(int, lightning.__version__.split(".")[:2])) >= (2, 6)
