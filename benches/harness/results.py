"""What a run found: timings, goals, and the file that keeps them for the report."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benches.harness.meters import Sample

RESULTS_FILE = Path(__file__).parents[2] / "build" / "benchmarks.json"
PYTHON, JAVA, IMPORT_DATA = "official Python", "official Java", "import-data"
LIMIT, FILES = "ready-made requests", "ready-made TsFiles"


@dataclass
class Timing:
    """One way's samples on one job of ``count`` units. Each measure of `Sample` reads as its median."""

    title: str
    way: str
    count: int
    unit: str
    samples: list[Sample] = field(default_factory=list)

    def __getattr__(self, measure):
        if measure not in Sample.__annotations__:
            raise AttributeError(measure)
        values = [getattr(sample, measure) for sample in self.samples]
        return None if None in values else statistics.median(values)

    @property
    def rate(self):
        """Units a second, until acknowledged."""
        return self.count / self.acknowledged

    @property
    def seconds(self):
        """Until on disk, if the job writes."""
        return self.on_disk or self.acknowledged

    @property
    def spread(self):
        """Half the range of the times, as a share of their median."""
        times = [sample.on_disk or sample.acknowledged for sample in self.samples]
        return (max(times) - min(times)) / 2 / self.seconds if len(times) > 1 else None


@dataclass
class Goal:
    title: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self):
        return self.value >= self.at_least if self.at_most is None else self.value <= self.at_most


@dataclass
class Results:
    setting: str = ""
    timings: list[Timing] = field(default_factory=list)
    goals: list[Goal] = field(default_factory=list)

    def jobs(self):
        """``{title: {way: timing}}``"""
        jobs = {}
        for timing in self.timings:
            jobs.setdefault(timing.title, {})[timing.way] = timing
        return jobs

    def save(self):
        """Keeps the jobs of earlier runs that this one did not repeat, so that a file can be run alone."""
        kept = Results.load() if RESULTS_FILE.exists() else Results()
        jobs = kept.jobs() | self.jobs()
        goals = {goal.title: goal for goal in kept.goals + self.goals}
        timings = [timing for ways in jobs.values() for timing in ways.values()]
        RESULTS_FILE.parent.mkdir(exist_ok=True)
        RESULTS_FILE.write_text(json.dumps(asdict(Results(self.setting, timings, list(goals.values())))))

    @classmethod
    def load(cls):
        saved = json.loads(RESULTS_FILE.read_text())
        timings = [Timing(**t | {"samples": [Sample(**s) for s in t["samples"]]}) for t in saved["timings"]]
        return cls(saved["setting"], timings, [Goal(**goal) for goal in saved["goals"]])
