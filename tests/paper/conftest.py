import pytest

from tests.paper.trader import Trader


@pytest.fixture
def trader():
    return Trader()
