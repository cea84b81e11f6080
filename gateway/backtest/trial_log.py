"""Counts the trials that offline commands have run on an algorithm, by its name."""

from hashlib import sha256
from pathlib import Path

import msgspec

from gateway.backtest.inputs import BacktestInputs


class TrialLog:
    """An append-only file of `KEY COUNT` lines. Repeating a run adds no trials."""

    def __init__(self, directory: Path, inputs: BacktestInputs, options: object) -> None:
        """`inputs` and `options` identify the current run."""
        self._path = directory / f"{inputs.algorithm.name.lower()}.trials"
        identity = msgspec.json.encode([inputs.compute_fingerprint(), options], order="sorted")
        self.key = sha256(identity).hexdigest()[:16]
        self._recorded_count: int | None = None  # read once: the file has a line for each trial

    def _read_counts(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            key, _, count = line.partition(" ")
            if count.isdecimal():
                counts[key] = max(int(count), counts.get(key, 0))
        return counts

    def count_other_trials(self) -> int:
        return sum(count for key, count in self._read_counts().items() if key != self.key)

    def record_trials(self, count: int) -> None:
        """Set the number of trials of the current run."""
        if self._recorded_count is None:
            self._recorded_count = self._read_counts().get(self.key, 0)
        if count > self._recorded_count:
            for directory in (self._path.parent.parent, self._path.parent):
                directory.mkdir(0o700, parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(f"{self.key} {count}\n")
            self._recorded_count = count
