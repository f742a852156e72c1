import os
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from mock_gpus import MockGpus
from synthetic_runs import request as family_request


class RealGpus:
    seen = None

    @contextmanager
    def installed(self):
        yield self


def _gpus(count):
    @pytest.fixture(params=["mock", pytest.param("cuda", marks=pytest.mark.cuda(gpus=count))])
    def fixture(request):
        """Within `installed()`, PyTorch finds GPUs: mocks, and in a second run of the test real ones."""
        return MockGpus(count) if request.param == "mock" else RealGpus()

    return fixture


gpu, two_gpus = _gpus(1), _gpus(2)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Where the Triton kernels run. On the CPU, that is in Triton's interpreter."""
    pytest.importorskip("triton")
    if request.param == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("the kernels are compiled for this machine's GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns a function that gives a family's config, overrides and flags."""
    return partial(family_request, folder=tmp_path_factory.mktemp("families"), is_tiny=True)
