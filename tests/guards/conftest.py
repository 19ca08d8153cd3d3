import pytest
from interpreted import interpreted


@pytest.fixture(autouse=True)
def without_iree():
    """Guards do not depend on what runs the graph."""
    with interpreted():
        yield
