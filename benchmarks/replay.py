"""`python -m benchmarks.replay [year|growth|trailing...]`. Exits non-zero if a must is missed.

Times the whole `replay` command on one-minute bars and random signals, under the default policy.
`make bench` runs `year` and `growth`.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measurement import Measurement
from benchmarks.reports import Usage, run_command
from gateway.common.clock import DAY_MS, MINUTE_MS
from tests.reports import harness

YEAR_OF_MINUTES = 365 * DAY_MS // MINUTE_MS
SIGNALS_PER_YEAR = 1000
WIDE_STOP_MULTIPLE = 15  # stops are 6% to 30% away


def append_rows(path: Path, source: Path) -> None:
    """Append the CSV file `source`, with its header only if `path` is new."""
    text = source.read_text()
    rows = text.partition("\n")[2] if path.exists() else text
    with path.open("a") as file:
        file.write(rows)


def write_inputs(directory: Path, years: int) -> None:
    """The candles of ten years would take gigabytes as objects, so each year is written alone."""
    price, part = 100_000, directory / "part.csv"
    for year in range(1, years + 1):
        start_ms = harness.START_MS - (years - year) * YEAR_OF_MINUTES * MINUTE_MS
        candles = harness.generate_random_walk(
            YEAR_OF_MINUTES, MINUTE_MS, year, price, volatility=0.0006, start_ms=start_ms
        )
        price = int(candles[-1].close)
        append_rows(directory / "BTC.csv", harness.write_candles(part, candles))
        for name, multiple in (("calls.csv", 1), ("wide.csv", WIDE_STOP_MULTIPLE)):
            harness.write_calls(part, candles, SIGNALS_PER_YEAR, year + 1, multiple)
            append_rows(directory / name, part)


def time_replay(directory: Path, signals: str, policy: object = "default") -> Usage:
    files = "--signals", directory / signals, "--candles", directory / "BTC.csv"
    return run_command("replay", *files, "--policy", policy, "--home", directory / "home")


def measure_year() -> Iterator[Measurement]:
    with TemporaryDirectory() as name:
        write_inputs(Path(name), 1)
        for label, signals in (("1,000 signals", "calls.csv"), ("wide stops", "wide.csv")):
            usage = time_replay(Path(name), signals)
            yield Measurement(f"Replay of a year, {label}", usage.seconds, "s", 2, 1, str(usage))


def measure_growth() -> Iterator[Measurement]:
    with TemporaryDirectory() as year_name, TemporaryDirectory() as decade_name:
        year, decade = Path(year_name), Path(decade_name)
        write_inputs(year, 1)
        write_inputs(decade, 10)
        for label, signals in (("", "calls.csv"), (", wide stops", "wide.csv")):
            # The short run is timed on both sides, because the machine's speed drifts.
            before, usage, after = (time_replay(path, signals) for path in (year, decade, year))
            ratio = 2 * usage.cpu_seconds / (before.cpu_seconds + after.cpu_seconds)
            yield Measurement(
                f"Replay's CPU at 10x the input{label}", ratio, "x", 10, 10, str(usage)
            )


def measure_trailing() -> Iterator[Measurement]:
    with TemporaryDirectory() as name:
        write_inputs(Path(name), 1)
        (policy := Path(name, "trailing.yaml")).write_text("exits: {trailing_pct: 1}")
        usage = time_replay(Path(name), "calls.csv", policy)
        yield Measurement("Replay of a year, trailing stop", usage.seconds, "s", 2, 1, str(usage))


def main() -> int:
    parts = {"year": measure_year, "growth": measure_growth, "trailing": measure_trailing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    miss_count = 0
    for part in parser.parse_args().parts or parts:
        for measurement in parts[part]():
            print(measurement, flush=True)
            miss_count += not measurement.meets_target(measurement.must)
    return 1 if miss_count else 0


if __name__ == "__main__":
    sys.exit(main())
