import pytest

from tests.support.brokers import Mosquitto


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path, "persistence true", f"persistence_location {tmp_path}/") as broker:
        yield broker
