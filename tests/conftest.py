import gc
import os
import tempfile
from contextlib import suppress

import pytest

_SCRATCH = tempfile.TemporaryDirectory(prefix="vitmask-tests-")

# Set before anything reads them; the processes that tests start inherit them.
for name in ("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT"):
    os.environ.pop(name, None)
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_CACHE_DIR=f"{_SCRATCH.name}/wandb",
    WANDB_CONFIG_DIR=f"{_SCRATCH.name}/wandb",
    WANDB_DATA_DIR=f"{_SCRATCH.name}/wandb",
    VITMASK_CACHE=f"{_SCRATCH.name}/cache",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
    OMP_NUM_THREADS="1",  # tests run side by side
    COLUMNS="200",
)

with suppress(ImportError):  # the GPU tests need only torch and pytest
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_and_gpu(request):
    import torch

    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


def pytest_collection_finish():
    import torch

    # After any fake tensor, autograd's first pass starts threads for fake GPUs, and then refuses forks.
    torch.ones((), requires_grad=True).backward()
    # The libraries' millions of objects would be walked by every full collection, and copied by every fork.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    _SCRATCH.cleanup()
