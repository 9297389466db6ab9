"""The layout of --help, and the log that --verbose enables."""

import re
import subprocess
import sys

import pytest

import formlets


def run_command(*arguments):
    command = [sys.executable, "-m", "formlets", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_help_groups_options_under_headings(cli):
    sections = dict(re.findall(r"^([\w ]+):\n((?:  .*\n)+)", cli("analyse", "--help")[1], re.MULTILINE))
    expected = {
        "Options": "--by",
        "Test options": "--permutations",
        "Alignment options": "--keep-cut",
        "Output options": "--verbose",
        "Reading options": "--labels",
        "Computing options": "--cluster",
    }
    assert [*sections] == [*expected]
    assert all(flag in sections[heading] for heading, flag in expected.items())


@pytest.mark.slow
def test_verbose_logs_stages_and_traceback(tmp_path):
    arguments = "convert", formlets.sample("animals"), "--where", "weight > 0", "-o", tmp_path / "out.csv"
    quiet, verbose = run_command(*arguments), run_command(*arguments, "--verbose")
    assert len(quiet.stderr.splitlines()) == 1
    assert "formlets.engine.progress INFO: Reading: 1 of 1 files" in verbose.stderr
    assert "Traceback" in verbose.stderr
    assert (verbose.returncode, verbose.stderr.splitlines()[-1]) == (quiet.returncode, quiet.stderr.strip())
