"""Every script's equations give the numbers of benchmark/checking/equations/."""

import re

import pytest

from benchmark.checking.checks import equation_checks, exemption


@pytest.mark.no_env
def test_the_equations_give_the_worked_numbers(script, tmp_path):
    checks = [check for check in equation_checks(script) if not exemption(script, check.name)]
    assert checks
    for check in checks:
        check.run(script, tmp_path)


@pytest.mark.no_env
def test_every_loss_has_a_worked_case(script):
    losses = {name for name in script.original.definitions if re.search("_(loss|target)$", name)} - {"sync_target"}
    assert losses <= {check.name for check in equation_checks(script)} | script.row.exempt.keys()
