"""Runs the tests against many mutations of the product, in a few milliseconds each.

The tests are collected and traced once, to record the lines that each one executes. Each batch of
mutations then runs in a forked process, which replaces functions' code in memory. No file is
changed.
"""

import ast
import gc
import inspect
import json
import os
import resource
import signal
import sys
import tempfile
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import import_module
from itertools import accumulate, batched, compress
from math import inf
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NoReturn

import hypothesis
import pytest
from structlog.testing import capture_logs

ROOT = Path(__file__).resolve().parent.parent
MAX_MEMORY_BYTES = 4 * 2**30
MUTATIONS_PER_PROCESS = 100  # a fork and its page faults cost as much as ten unit tests
MIN_TIMEOUT_SECONDS = 0.25
UNIT_TEST_DIRECTORIES = ("tests/risk", "tests/model", "tests/policy", "tests/marketdata/calendar")
API_TEST_DIRECTORY, OMS_TEST_DIRECTORY = "tests/interfaces/api", "tests/oms"
EXECUTION_TEST_DIRECTORY = "tests/execution"

type Definition = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Target:
    """Packages under `gateway/`, and the tests that must detect a mutation of them."""

    packages: tuple[str, ...]
    test_directories: tuple[str, ...]

    def list_source_paths(self) -> list[Path]:
        directories = [ROOT / "gateway" / package for package in self.packages]
        return sorted(path for directory in directories for path in directory.rglob("*.py"))


TARGETS = {
    # Some pre-trade checks apply only to /v1 entries, so only the API tests reach them.
    "risk": Target(("model", "portfolio", "risk"), (*UNIT_TEST_DIRECTORIES, API_TEST_DIRECTORY)),
    "oms": Target(("oms",), (OMS_TEST_DIRECTORY,)),
    "execution": Target(("execution",), (EXECUTION_TEST_DIRECTORY, API_TEST_DIRECTORY)),
}


@dataclass
class Mutation:
    path: Path
    function_name: str  # qualified
    source: str  # of the whole mutated function
    lines: range  # only a test that executes one of these can detect the mutation
    label: str

    @contextmanager
    def apply(self) -> Iterator[None]:
        module = import_module(".".join(self.path.relative_to(ROOT).with_suffix("").parts))
        function: Any = module
        for name in self.function_name.split("."):
            function = inspect.getattr_static(function, name)
        if isinstance(function, property):
            function = function.fget
        elif isinstance(function, cached_property):
            function = function.func
        function = inspect.unwrap(function)
        tree = ast.parse(textwrap.dedent(self.source))
        definition = tree.body[0]
        assert isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef)
        definition.decorator_list = []
        if "__class__" in function.__code__.co_freevars:  # `super()` needs an enclosing class
            tree = ast.parse("class Owner: pass")
            assert isinstance(tree.body[0], ast.ClassDef)
            tree.body[0].body = [definition]
        namespace: dict[str, Any] = {}
        exec(compile(tree, self.path, "exec"), vars(module), namespace)
        members = vars(namespace["Owner"]) if "Owner" in namespace else namespace
        mutant: FunctionType = members[definition.name]
        with pytest.MonkeyPatch.context() as patch:
            for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
                patch.setattr(function, attribute, getattr(mutant, attribute))
            yield


@contextmanager
def _create_temporary_path() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


FIXTURES: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "monkeypatch": pytest.MonkeyPatch.context,
    "tmp_path": _create_temporary_path,
}


@dataclass
class Test:
    name: str
    function: Callable[..., object]
    fixture_names: set[str]
    cpu_seconds: float = 0
    last_kill_index: int = 0

    def run(self) -> None:
        with ExitStack() as stack:
            self.function(
                **{name: stack.enter_context(FIXTURES[name]()) for name in self.fixture_names}
            )

    def is_passing(self) -> bool:
        """The timeout is in CPU time, so that machine load cannot count as a failure."""
        seconds = MIN_TIMEOUT_SECONDS + 5 * self.cpu_seconds
        try:
            try:
                # It repeats, because an event loop's cleanup can loop too.
                signal.setitimer(signal.ITIMER_PROF, seconds, MIN_TIMEOUT_SECONDS)
                self.run()
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except BaseException:
            return False
        return True

    def is_unit_test_of(self, module_filename: str) -> bool:
        own_file = f"{EXECUTION_TEST_DIRECTORY}/test_{module_filename}::"
        return self.name.startswith((*UNIT_TEST_DIRECTORIES, own_file))


class Suite:
    """The in-process tests of `targets`, indexed by the source lines that they execute."""

    def __init__(self, targets: Iterable[Target], *extra_directories: str) -> None:
        self.tests: list[Test] = []
        self._indexes_by_line: dict[tuple[str, int], list[int]] = defaultdict(list)
        self._kill_count = 0
        source_paths: set[str] = set()
        test_paths = {str(ROOT / directory) for directory in extra_directories}
        for target in targets:
            source_paths.update(map(str, target.list_source_paths()))
            test_paths.update(str(ROOT / directory) for directory in target.test_directories)
        options = ["--collect-only", "-p", "no:terminal", "-p", "no:cacheprovider"]
        options.append("--ignore-glob=*/test_docs.py")  # it verifies the docs, not the code
        if pytest.main([*options, *sorted(test_paths)], plugins=[self]):
            raise SystemExit(f"test collection failed: run pytest {' '.join(sorted(test_paths))}")
        self._cached_functions = _list_cached_functions(source_paths)
        gc.freeze()  # or a test's time would include collections of the imported modules
        for index, test in enumerate(self.tests):
            self._clear_caches()  # or only the first test would execute their lines
            with _trace_lines(source_paths) as lines, capture_logs(), redirect_stdout(None):
                start_seconds = time.process_time()
                test.run()  # a test that fails without a mutation aborts the run
                test.cpu_seconds = time.process_time() - start_seconds
            for line in lines:
                self._indexes_by_line[line].append(index)
        gc.collect()
        gc.freeze()  # so that a fork copies few pages

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if not isinstance(item, pytest.Function) or hypothesis.is_hypothesis_test(item.obj):
                continue  # one property test takes as long as all other tests together
            arguments = item.callspec.params if hasattr(item, "callspec") else {}
            fixture_names = inspect.signature(item.obj).parameters.keys() - arguments.keys()
            if fixture_names <= FIXTURES.keys() and not inspect.iscoroutinefunction(item.obj):
                self.tests.append(Test(item.nodeid, partial(item.obj, **arguments), fixture_names))

    def find_failing_tests(
        self, mutations: Iterable[Mutation], max_scenario_seconds: float = inf
    ) -> Iterator[tuple[Mutation, str | None]]:
        """Yield each mutation with the name of a test that fails or times out under it, or None.

        The unit tests run first, and then scenarios for `max_scenario_seconds` of CPU time.
        """
        for batch in batched(mutations, MUTATIONS_PER_PROCESS, strict=False):
            indexes = self._run_batch(batch, max_scenario_seconds)
            for mutation, index in zip(batch, indexes, strict=True):
                self._record_kill(index)
                yield mutation, None if index is None else self.tests[index].name

    def _run_batch(self, batch: Sequence[Mutation], max_seconds: float) -> list[int | None]:
        """Return the index of each mutation's failing test. A failed process splits `batch`."""
        read_fd, write_fd = os.pipe()
        if (child_pid := os.fork()) == 0:
            self._run_in_child(batch, max_seconds, write_fd)
        os.close(write_fd)
        with os.fdopen(read_fd) as pipe:
            output = pipe.read()
        if os.waitpid(child_pid, 0)[1] == 0:
            return list(json.loads(output))
        if len(batch) == 1:
            raise SystemExit(f"cannot apply or run mutation: {batch[0].label}")
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        return [index for half in halves for index in self._run_batch(half, max_seconds)]

    def _run_in_child(self, batch: Sequence[Mutation], max_seconds: float, fd: int) -> NoReturn:
        exit_code = 1
        try:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
            for stream_fd in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream_fd)
            signal.signal(signal.SIGPROF, lambda *_: sys.exit())  # asyncio propagates SystemExit
            indexes = [self._find_failing_index(mutation, max_seconds) for mutation in batch]
            # A mutant may have corrupted global state, which would count as a kill of later ones.
            self._clear_caches()
            if all(
                self.tests[index].is_passing() for index in set(indexes[1:]) if index is not None
            ):
                os.write(fd, json.dumps(indexes).encode())
                exit_code = 0
        finally:
            os._exit(exit_code)

    def _find_failing_index(self, mutation: Mutation, max_seconds: float) -> int | None:
        self._clear_caches()
        with mutation.apply():
            indexes = self._select_indexes(mutation, max_seconds)
            failing = next((index for index in indexes if not self.tests[index].is_passing()), None)
        self._record_kill(failing)
        return failing

    def _select_indexes(self, mutation: Mutation, max_seconds: float) -> list[int]:
        path, filename, tests = str(mutation.path), mutation.path.name, self.tests
        covering = {index for line in mutation.lines for index in self._indexes_by_line[path, line]}
        units, scenarios = list[int](), list[int]()
        for index in sorted(covering, key=lambda index: self._get_sort_key(tests[index])):
            (units if tests[index].is_unit_test_of(filename) else scenarios).append(index)
        start_seconds = accumulate((tests[index].cpu_seconds for index in scenarios), initial=0.0)
        return [*units, *compress(scenarios, (seconds < max_seconds for seconds in start_seconds))]

    def _record_kill(self, index: int | None) -> None:
        if index is not None:
            self._kill_count += 1
            self.tests[index].last_kill_index = self._kill_count

    def _clear_caches(self) -> None:
        for cached in self._cached_functions:
            cached.cache_clear()

    def _get_sort_key(self, test: Test) -> float:
        """Prefer fast tests, and those that detected a recent mutation."""
        return test.cpu_seconds * min(50, 1 + self._kill_count - test.last_kill_index)


def _list_cached_functions(source_paths: set[str]) -> list[Any]:
    namespaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    sources = [names for names in namespaces if names.get("__file__") in source_paths]
    members = [member for names in sources for member in list(names.values())]
    return [member for member in members if isinstance(member, type(cache(print)))]


@contextmanager
def _trace_lines(source_paths: set[str]) -> Iterator[set[tuple[str, int]]]:
    """Collect the executed lines of `source_paths`, and the first line of each called function."""
    monitoring, tool_id = sys.monitoring, sys.monitoring.PROFILER_ID
    lines: set[tuple[str, int]] = set()

    def record_line(code: CodeType, line: int) -> object:
        lines.add((code.co_filename, line))
        return monitoring.DISABLE

    def record_call(code: CodeType, _offset: int) -> object:
        if code.co_filename in source_paths:
            lines.add((code.co_filename, code.co_firstlineno))
            monitoring.set_local_events(tool_id, code, monitoring.events.LINE)
        return monitoring.DISABLE

    monitoring.use_tool_id(tool_id, "trials")
    monitoring.register_callback(tool_id, monitoring.events.LINE, record_line)
    monitoring.register_callback(tool_id, monitoring.events.PY_START, record_call)
    monitoring.set_events(tool_id, monitoring.events.PY_START)
    monitoring.restart_events()
    try:
        yield lines
    finally:
        monitoring.free_tool_id(tool_id)


def iterate_functions(path: Path) -> Iterator[tuple[str, Definition]]:
    """Yield the qualified name and definition of each function and method in `path`."""
    for node in ast.parse(path.read_text()).body:
        prefix, members = (
            (f"{node.name}.", node.body) if isinstance(node, ast.ClassDef) else ("", [node])
        )
        for member in members:
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                yield prefix + member.name, member


def get_first_line(function: Definition) -> int:
    """Return the `co_firstlineno` of `function`, which is that of its first decorator, if any."""
    return min(node.lineno for node in (function, *function.decorator_list))
