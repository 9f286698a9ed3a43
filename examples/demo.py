"""Imports a week of a pumping network's SCADA export into a local IoTDB, then collects a live MQTT feed.

python examples/demo.py             starts a throw-away server
python examples/demo.py HOST:PORT   uses that one, and its database "plant"
"""

import json
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from iotpool.local import LocalServer
from iotpool.mqtt import MqttPool

COMMAND = [sys.executable, "-m", "iotpool"]
STATIONS = ["Harbour", "Hillside", "Old Mill", "Riverbank"]
PUMPS_A_STATION = 6
MINUTES = 7 * 24 * 60
HEADER = """\
Water network: pump log, one reading a minute

Timestamp;Station;Pump;Flow;Pressure;Power;Bearing temp;Starts;Running;State
;;;m³/h;bar;kW;°C;;;
"""
QUERY = """\
SELECT station, count(*) AS readings, round(avg(flow), 1) AS mean_flow,
       round(sum(power) / 60) AS kwh, max("bearing temp") AS hottest
FROM pumps GROUP BY station ORDER BY station"""
LIVE_SECONDS = 3
LIVE_QUERY = """\
SELECT station, count(*) AS readings, max(time) AS latest, count("vibration.rms") AS with_new_sensor
FROM pumps WHERE time > now() - 1m GROUP BY station ORDER BY station"""


def write_export(path):
    """As a European control room saves it: a title, units, day-first dates, decimal commas and gaps."""
    random = np.random.default_rng(7)
    pumps = len(STATIONS) * PUMPS_A_STATION
    minute = np.arange(MINUTES)[:, None]
    demand = 0.65 + 0.3 * np.sin((minute / 1440 - 0.3) * 2 * np.pi)
    running = demand > np.tile(np.linspace(0, 0.85, PUMPS_A_STATION), len(STATIONS))
    flow = running * (random.uniform(90, 260, pumps) * demand + random.normal(0, 2, running.shape))
    pressure = 2.1 + running * (3.5 - flow / 150) + random.normal(0, 0.02, running.shape)
    power = flow * pressure / 27

    def measured(values, digits):
        text = pa.array(np.abs(values).round(digits).ravel(), mask=random.random(values.size) < 0.002)
        return pc.replace_substring(text.cast(pa.string()), ".", ",").fill_null("n/a")

    times = pa.array(np.datetime64("2025-06-09", "s") + minute.ravel() * 60)
    pump = np.tile(np.arange(pumps), MINUTES)
    columns = [
        pc.strftime(times, "%d.%m.%Y %H:%M").take(np.repeat(minute, pumps)),
        pa.array(STATIONS).take(pump // PUMPS_A_STATION),
        pa.array([f"{number + 1:03}" for number in range(pumps)]).take(pump),
        measured(flow, 1),
        measured(pressure, 2),
        measured(power, 1),
        measured(24 + power * 1.3 + random.normal(0, 0.3, running.shape), 1),
        pa.array((np.diff(running, axis=0, prepend=False) & running).cumsum(axis=0).ravel()),
        pa.array(["FALSE", "TRUE"]).take(running.ravel().astype(int)),
        pa.array(["standby", "pumping"]).take(running.ravel().astype(int)),
    ]
    lines = pc.binary_join_element_wise(*(column.cast(pa.string()) for column in columns), ";")
    path.write_text(HEADER + "\n".join(lines.to_pylist()) + "\n", encoding="utf-8", newline="\r\n")


def iotpool(*arguments, folder):
    print(f"\n$ iotpool {shlex.join(arguments)}\n", flush=True)
    subprocess.run([*COMMAND, *arguments], cwd=folder, check=True)


@contextmanager
def running(*command, **options):
    """Runs a program for as long as the block does, and then asks it to stop."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def publish_readings(broker):
    """Each pump reports ten times a second, and half way through gets a new sensor."""
    with MqttPool(broker) as publisher:
        for step in range(10 * LIVE_SECONDS):
            for pump in range(len(STATIONS) * PUMPS_A_STATION):
                topic = f"water/{STATIONS[pump // PUMPS_A_STATION]}/{pump + 1:03}"
                reading = {"flow": 140 + pump + step / 4, "pressure": "n/a" if step % 7 == 6 else 4}
                if step >= 5 * LIVE_SECONDS:
                    reading["vibration"] = {"rms": 1.5 + pump / 8}
                publisher.publish(topic, json.dumps(reading))
            if step % 10 == 9:
                print(f"  published on {topic}: {json.dumps(reading)}", flush=True)
            time.sleep(0.1)


def collect_live_feed(server, folder):
    mosquitto = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin:/usr/local/sbin")
    if mosquitto is None:
        sys.exit("The live feed needs the MQTT broker Mosquitto. `make demo` installs it.")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        host, port = unused.getsockname()
    (folder / "broker.conf").write_text(f"listener {port} {host}\nallow_anonymous true\nlog_dest none\n")
    arguments = ["collect", "--broker", f"{host}:{port}", "--topic", "water/{station}/{pump}", *server]
    arguments += ["--to", "pumps", "--state", "state"]
    print(f"\n$ iotpool {shlex.join(arguments)}\n", flush=True)
    with (
        running(mosquitto, "-c", folder / "broker.conf"),
        running(*COMMAND, *arguments, cwd=folder, stderr=subprocess.PIPE, text=True) as collector,
    ):
        for line in collector.stderr:
            print(line, end="", flush=True)
            if "subscribed" in line:
                publish_readings(f"{host}:{port}")
                collector.terminate()
        if collector.wait():
            sys.exit("The collector failed.")


def main(url=None):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="iotpool-demo-")))
        write_export(folder / "pumps.csv")
        lines = (folder / "pumps.csv").read_text(encoding="utf-8").splitlines()
        print(f"pumps.csv has {len(lines):,} lines:\n", *lines[:7], "...", sep="\n", flush=True)
        if url is None:
            print("\nStarting a local IoTDB. The first start downloads it.", flush=True)
            url = stack.enter_context(LocalServer()).url
        server = ["--url", url, "--database", "plant"]
        layout = ["--to", "pumps", "--tags", "Station,Pump", "--zone", "Europe/Amsterdam"]
        iotpool("import", "pumps.csv", *server, *layout, folder=folder)
        iotpool("query", " ".join(QUERY.split()), *server, folder=folder)
        collect_live_feed(server, folder)
        iotpool("query", " ".join(LIVE_QUERY.split()), *server, folder=folder)


if __name__ == "__main__":
    main(*sys.argv[1:2])
