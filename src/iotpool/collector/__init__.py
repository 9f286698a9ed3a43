"""Stores the messages of an MQTT broker in IoTDB. Needs the ``collect`` extra."""

from importlib.util import find_spec

from iotpool.errors import missing_extra

if not all(map(find_spec, ["paho", "msgspec", "prometheus_client"])):
    raise missing_extra("collect", "the collector")

from iotpool.collector.collector import Collector, CollectorStats
from iotpool.collector.options import Broker, Limits, Subscription

__all__ = ["Broker", "Collector", "CollectorStats", "Limits", "Subscription"]
