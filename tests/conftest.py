import logging
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "halfstep", max_examples=30, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("halfstep")


@pytest.fixture(scope="session")
def shared():
    """Real speech and NeMo's recorded outputs, which are not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "nemo").is_dir():
        pytest.skip("needs real speech and NeMo's recorded outputs in ../shared")
    return folder


@pytest.fixture
def said(caplog):
    """Everything that halfstep notes or warns of during the test, as `said.text`."""
    logger = logging.getLogger("halfstep")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
