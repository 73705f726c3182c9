"""Each example reproduces its failure on Fashion-MNIST, and cures it."""

import re

import pytest

from examples import datasets, large_batch, split_by_label
from tests.processes import run_forked


@pytest.mark.extra  # `helpers/` shows the same cures on small data.
@pytest.mark.skipif(not datasets.DEBIAN_FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize(("example", "margin"), [(large_batch, 2), (split_by_label, 2.5)], ids=["batch", "labels"])
def test_the_example_fails_without_its_helper_and_is_cured_with_it(example, margin, capfd):
    run_forked(lambda: example.main([]), timeout=170)
    one_device, failed, cured = map(float, re.findall(r": ([\d.]+)%", capfd.readouterr().out))
    assert one_device > 80
    assert failed < one_device - 5
    assert abs(cured - one_device) <= margin
