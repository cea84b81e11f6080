"""Mutate every function of a target, and list the surviving mutants.

`python -m tools.mutants [risk] [execution]`. The target `risk` includes model and portfolio.

The mutations are all of mutmut's. Its own runner is not used, because it skips properties and
starts pytest anew for each mutant.
"""

import ast
import sys
import textwrap
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from pathlib import Path

import click
import libcst
from libcst.metadata import CodeRange, MetadataWrapper, WhitespaceInclusivePositionProvider
from mutmut.mutation.mutators import mutation_operators

from tools.trials import (
    OMS_TEST_DIRECTORY,
    ROOT,
    TARGETS,
    Mutation,
    Suite,
    get_first_line,
    iterate_functions,
)

# A lower count means that code has moved out of the target's packages.
MIN_FUNCTION_COUNTS = {"risk": 500, "execution": 250}
MIN_KILLED_PCT = 95
MAX_SCENARIO_SECONDS = 0.3
DIFF_CONTEXT_LENGTH = 30


def iterate_mutations(path: Path) -> Iterator[Mutation]:
    lines = path.read_text().splitlines(keepends=True)
    for name, function in iterate_functions(path):
        original = textwrap.dedent("".join(lines[function.lineno - 1 : function.end_lineno]))
        seen = {_normalize_source(original), None}
        for code_range, source in _iterate_mutated_sources(original):
            if (normalized := _normalize_source(source)) not in seen:
                seen.add(normalized)
                line, last = (
                    function.lineno + point.line - 1 for point in (code_range.start, code_range.end)
                )
                label = (
                    f"{path.relative_to(ROOT / 'gateway')}:{line} {_format_diff(original, source)}"
                )
                executed_lines = range(_find_statement_start(function, line), last + 1)
                yield Mutation(path, name, source, executed_lines, label)


def _iterate_mutated_sources(original: str) -> Iterator[tuple[CodeRange, str]]:
    wrapper = MetadataWrapper(libcst.parse_module(original))
    module, code_ranges = wrapper.module, wrapper.resolve(WhitespaceInclusivePositionProvider)
    lines = original.splitlines(keepends=True)
    for node in _walk_nodes(module):
        for kind, _, operator in mutation_operators:
            for mutated in operator(node) if isinstance(node, kind) else ():
                start, end = code_ranges[node].start, code_ranges[node].end
                if isinstance(node, libcst.Match):  # the only one that needs its indentation
                    yield (
                        code_ranges[node],
                        module.code_for_node(module.deep_replace(node, mutated)),
                    )
                    continue
                before = "".join(lines[: start.line - 1]) + lines[start.line - 1][: start.column]
                after = "".join(lines[end.line - 1 :])[end.column :]
                yield code_ranges[node], before + module.code_for_node(mutated) + after


def _walk_nodes(node: libcst.CSTNode) -> Iterator[libcst.CSTNode]:
    if not isinstance(node, libcst.Annotation):
        yield node
        for child in node.children:
            yield from _walk_nodes(child)


def _normalize_source(source: str) -> str | None:
    """Return `source` in a canonical layout, or None if it is not valid Python."""
    try:
        return ast.unparse(ast.parse(source))
    except SyntaxError:
        return None


def _find_statement_start(function: ast.FunctionDef | ast.AsyncFunctionDef, line: int) -> int:
    statement_lines = [node.lineno for node in ast.walk(function) if isinstance(node, ast.stmt)][1:]
    return max(
        (start for start in statement_lines if start <= line), default=get_first_line(function)
    )


def _get_common_prefix_length(first: str, second: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second, strict=False)))


def _format_diff(original: str, mutant: str) -> str:
    old, new = " ".join(original.split()), " ".join(mutant.split())
    head = _get_common_prefix_length(old, new)
    tail = _get_common_prefix_length(old[head:][::-1], new[head:][::-1])
    removed, added = old[head : len(old) - tail], new[head : len(new) - tail]
    before, after = old[:head][-DIFF_CONTEXT_LENGTH:], old[len(old) - tail :][:DIFF_CONTEXT_LENGTH]
    return f"{before}[-{removed:.60}-]{{+{added:.60}+}}{after}"


def _select_paths(target_name: str, modules: tuple[str, ...]) -> list[Path]:
    paths = TARGETS[target_name].list_source_paths()
    function_count = sum(len(list(iterate_functions(path))) for path in paths)
    if function_count < MIN_FUNCTION_COUNTS[target_name]:
        raise click.ClickException(
            f"found {function_count} functions in {target_name}, "
            f"expected at least {MIN_FUNCTION_COUNTS[target_name]}"
        )
    return [path for path in paths if not modules or path.stem in modules]


@click.command(help=__doc__)
@click.argument("target_names", nargs=-1, type=click.Choice(list(MIN_FUNCTION_COUNTS)))
@click.option("--module", "modules", multiple=True, help="Mutate only this module, such as fills.")
@click.option(
    "--every", "step", default=1, type=click.IntRange(min=1), help="Try every Nth mutant."
)
@click.option("--offset", default=0, type=click.IntRange(min=0), help="Skip this many mutants.")
@click.option(
    "--scenario-seconds",
    "max_scenario_seconds",
    default=MAX_SCENARIO_SECONDS,
    help="CPU time of the scenarios for a mutant that passes the unit tests; inf runs them all.",
)
def main(
    target_names: tuple[str, ...],
    modules: tuple[str, ...],
    step: int,
    offset: int,
    max_scenario_seconds: float,
) -> None:
    paths = {name: _select_paths(name, modules) for name in target_names or MIN_FUNCTION_COUNTS}
    if unknown := set(modules) - {path.stem for group in paths.values() for path in group}:
        raise click.BadParameter(f"no module named {min(unknown)}", param_hint="--module")
    suite, is_below_minimum = Suite((TARGETS[name] for name in paths), OMS_TEST_DIRECTORY), False
    for name, target_paths in paths.items():
        mutant_count = killed_count = 0
        mutations = chain.from_iterable(map(iterate_mutations, target_paths))
        sample = islice(mutations, offset, None, step)
        for mutation, failing_test in suite.find_failing_tests(sample, max_scenario_seconds):
            mutant_count += 1
            if failing_test:
                killed_count += 1
            else:
                click.echo(mutation.label)
        if mutant_count:
            killed_pct = 100 * killed_count / mutant_count
            click.echo(f"{name}: {killed_count} of {mutant_count} killed: {killed_pct:.1f}%")
            is_below_minimum |= killed_pct < MIN_KILLED_PCT
    sys.exit(is_below_minimum)


if __name__ == "__main__":
    main()
