import subprocess
import sys
from pathlib import Path

from gateway.risk.checks.registry import ENTRY_CHECKS, SPOT_CHECKS
from gateway.risk.stop_maintenance import MAINTENANCE_RULES


def test_disabling_any_check_rule_or_refusal_fails_a_test():
    command = [sys.executable, "-m", "tools.disable", "risk"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    kinds = [line.split()[0] for line in result.stdout.splitlines()]
    assert kinds.count("check") == len({*ENTRY_CHECKS, *SPOT_CHECKS})
    assert kinds.count("maintenance") == len(MAINTENANCE_RULES)
    assert kinds.count("refusal") > len(ENTRY_CHECKS)
