"""Disable each entry check, maintenance rule and refusal in turn, and name a test that fails.

`python -m tools.disable [risk] [oms] [execution]`. The product has no such switch: its code is
mutated in the memory of a forked process.
"""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path

import click

from gateway.risk.checks.registry import ENTRY_CHECKS, SPOT_CHECKS
from gateway.risk.stop_maintenance import MAINTENANCE_RULES
from tools.trials import ROOT, TARGETS, Mutation, Suite, get_first_line, iterate_functions

# A lower count means that code has moved out of the target's packages.
MIN_REFUSAL_COUNTS = {"risk": 115, "oms": 20, "execution": 38}
REFUSAL_TYPES = ("Refusal", "RejectedError")


def build_empty_function(kind: str, function: Callable[..., object]) -> Mutation:
    path, name = Path(inspect.getfile(function)), function.__name__
    definition = dict(iterate_functions(path))[name]
    line = get_first_line(definition)
    definition.body = [ast.Pass()]
    return Mutation(path, name, ast.unparse(definition), range(line, line + 1), f"{kind} {name}")


def _find_refusal_names() -> set[str]:
    """Return the refusal types, their constants, and the functions that always return one."""
    names = set(REFUSAL_TYPES)
    for target in TARGETS.values():
        for path in target.list_source_paths():
            for node in ast.parse(path.read_text()).body:
                match node:
                    case ast.FunctionDef(returns=ast.Name(type_name)) if type_name in REFUSAL_TYPES:
                        names.add(node.name)
                    case ast.Assign([ast.Name(name)], ast.Call(ast.Name("Refusal"))):
                        names.add(name)
    return names


def _is_refusal_statement(node: ast.AST, refusal_names: set[str]) -> bool:
    if not isinstance(node, ast.Return | ast.Raise | ast.Assign | ast.Expr):
        return False
    names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
    return bool(names & refusal_names) and "isinstance" not in names


class _StatementRemover(ast.NodeTransformer):
    def __init__(self, line: int) -> None:
        self.line = line

    def visit(self, node: ast.AST) -> ast.AST:
        if getattr(node, "lineno", None) != self.line or not isinstance(node, ast.stmt):
            return self.generic_visit(node)
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            node.value = ast.Constant(None)
            return node
        return ast.Pass()


def iterate_refusal_removals(paths: list[Path]) -> Iterator[Mutation]:
    refusal_names = _find_refusal_names()
    for path in paths:
        for name, function in iterate_functions(path):
            for node in () if name in refusal_names else ast.walk(function):
                if isinstance(node, ast.stmt) and _is_refusal_statement(node, refusal_names):
                    source = ast.unparse(_StatementRemover(node.lineno).visit(deepcopy(function)))
                    lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                    label = f"refusal {path.relative_to(ROOT / 'gateway')}:{node.lineno}"
                    yield Mutation(path, name, source, lines, label)


@click.command(help=__doc__)
@click.argument("target_names", nargs=-1, type=click.Choice(list(MIN_REFUSAL_COUNTS)))
def main(target_names: tuple[str, ...]) -> None:
    target_names = target_names or tuple(MIN_REFUSAL_COUNTS)
    mutations: list[Mutation] = []
    for name in target_names:
        removals = list(iterate_refusal_removals(TARGETS[name].list_source_paths()))
        if len(removals) < MIN_REFUSAL_COUNTS[name]:
            raise click.ClickException(
                f"found {len(removals)} refusals in {name}, "
                f"expected at least {MIN_REFUSAL_COUNTS[name]}"
            )
        mutations += removals
    if "risk" in target_names:
        checks = dict.fromkeys((*ENTRY_CHECKS, *SPOT_CHECKS))
        mutations += [build_empty_function("check", check) for check in checks]
        mutations += [build_empty_function("maintenance", rule) for rule in MAINTENANCE_RULES]
    suite, undetected_count = Suite(TARGETS[name] for name in target_names), 0
    for mutation, failing_test in suite.find_failing_tests(mutations):
        undetected_count += failing_test is None
        click.echo(f"{mutation.label:<49} {failing_test or 'NO TEST FAILS'}")
    click.echo(f"{len(mutations)} disabled, {undetected_count} undetected")
    sys.exit(undetected_count > 0)


if __name__ == "__main__":
    main()
