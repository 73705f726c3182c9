import pytest
import torch
import torch._dynamo  # The first optimizer imports this, which would cost each forked worker seconds.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.device_count():  # This call leaves CUDA fit to fork.
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    """Tests fork from this process, and OpenMP's threads don't survive a fork."""
    torch.set_num_threads(1)
