iotpool query "create aligned timeseries root.plant.north.t0(power DOUBLE)"
python - <<'END'
from iotpool.mqtt import MqttPool

with MqttPool("127.0.0.1:1883") as devices:
    devices.publish("farm/north/t0/data", '{"ts": 1714564800, "power": "20,5"}', retain=True).result()
    devices.publish("farm/north/t1/data", '{"ts": 1714564800, "power": 20}', retain=True)
END
