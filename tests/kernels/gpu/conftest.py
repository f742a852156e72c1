import os

import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Without a GPU, Triton's interpreter runs the kernels."""
    if request.param == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("the kernels are compiled for this machine's GPU")
    return torch.device(request.param)
