import pytest


@pytest.fixture(autouse=True)
def interpreted_by_default(without_iree):
    """Guards do not depend on what runs the graph."""
