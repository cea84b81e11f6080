"""Registers long work and waits, and displays them on stderr while a CLI command runs.

Any layer and thread may register one. Without `run_display`, as in a serving gateway, nothing is
printed.
"""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

lazy from tqdm import tqdm

BAR_DELAY_SECONDS = 0.5
NOTICE_DELAY_SECONDS = 1.5
REFRESH_INTERVAL_SECONDS = 0.1
_BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
_ELAPSED_FORMAT = "{desc}: {elapsed}{postfix}"


@dataclass(eq=False)
class Activity:
    """The caller updates `completed`, `total` and `detail`. `total` is None while unknown."""

    description: str
    total: float | None = None
    is_wait: bool = False
    completed: float = 0
    detail: str = ""
    started_at: float = field(default_factory=time.monotonic)


class _Display:
    def __init__(self) -> None:
        self.activities: list[Activity] = []  # oldest first
        self.is_enabled = False
        self.bar_activity: Activity | None = None
        self.lock = threading.RLock()  # the garbage collector may end a generator's activity
        self._bar: tqdm | None = None
        self._printed_notices: set[str] = set()

    def refresh(self) -> None:
        with self.lock, suppress(OSError):  # stderr may be closed, or on a full disk
            if not self.is_enabled:
                return
            if wait := self._find_overdue(NOTICE_DELAY_SECONDS, is_wait=True):
                self._print_notice(f"Waiting for {wait.description}. Ctrl-C stops waiting.\n")
            if sys.stderr.isatty() and (work := self._find_overdue(BAR_DELAY_SECONDS)):
                self._draw_bar(work)

    def _find_overdue(self, delay_seconds: float, *, is_wait: bool = False) -> Activity | None:
        """Return the newest, which is the most specific of nested activities."""
        deadline = time.monotonic() - delay_seconds
        for activity in self.activities[::-1]:
            if activity.is_wait == is_wait and activity.started_at <= deadline:
                return activity
        return None

    def _print_notice(self, notice: str) -> None:
        if notice not in self._printed_notices:
            self._printed_notices.add(notice)
            self.close_bar()
            sys.stderr.write(notice)

    def _draw_bar(self, activity: Activity) -> None:
        if self._bar is None or activity is not self.bar_activity:
            self.close_bar()
            self.bar_activity = activity
            tqdm.set_lock(self.lock)  # its default lock starts a multiprocessing resource tracker
            self._bar = tqdm(
                desc=activity.description, bar_format="{desc}", leave=False, dynamic_ncols=True
            )
            self._bar.start_t -= time.monotonic() - activity.started_at
        self._bar.bar_format = _BAR_FORMAT if activity.total else _ELAPSED_FORMAT
        self._bar.n, self._bar.total = activity.completed, activity.total
        self._bar.set_postfix_str(activity.detail)
        if activity not in self.activities:  # it ended before `bar_activity` was set
            self.close_bar()

    def close_bar(self) -> None:
        with self.lock:
            if self._bar is not None:
                self._bar.close()
            self._bar = self.bar_activity = None


_display = _Display()


@contextmanager
def _register_activity(activity: Activity) -> Iterator[Activity]:
    _display.activities.append(activity)
    try:
        yield activity
    finally:
        _display.activities.remove(activity)
        if _display.bar_activity is activity:
            _display.close_bar()


def track_progress(
    description: str, total: float | None = None
) -> AbstractContextManager[Activity]:
    """A terminal shows a progress bar after `BAR_DELAY_SECONDS`, and clears it afterwards."""
    return _register_activity(Activity(description, total))


def iterate_with_progress[T](description: str, items: Sequence[T]) -> Iterator[T]:
    with track_progress(description, len(items)) as activity:
        for item in items:
            yield item
            activity.completed += 1


def track_wait(subject: str) -> AbstractContextManager[object]:
    """After `NOTICE_DELAY_SECONDS`, one line names `subject`, on a terminal or not."""
    if not _display.is_enabled:  # a serving gateway calls this for every order
        return nullcontext()
    return _register_activity(Activity(subject, is_wait=True))


def disable_display() -> None:
    _display.is_enabled = False
    _display.close_bar()


@contextmanager
def suspend_display() -> Iterator[None]:
    """Leave the terminal to a prompt."""
    was_enabled = _display.is_enabled
    disable_display()
    try:
        yield
    finally:
        _display.is_enabled = was_enabled


@contextmanager
def run_display() -> Iterator[None]:
    """Display activities from a thread, because the caller's thread may be blocked."""
    stopped = threading.Event()

    def refresh_until_stopped() -> None:
        while not stopped.wait(REFRESH_INTERVAL_SECONDS):
            _display.refresh()

    _display.is_enabled = True
    threading.Thread(target=refresh_until_stopped, name="progress", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
        disable_display()
