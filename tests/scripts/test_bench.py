"""What the benchmarks share."""

import subprocess
import sys
from pathlib import Path

from benchmarks.sides import alternate

SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_sides_take_turns_and_each_figure_has_its_median():
    order = []
    found = alternate("AB", 3, lambda side: order.append(side) or [len(order), len(order) ** 2])
    assert "".join(order) == "ABBAAB"
    assert found == {"A": [(1, 4, 5), (1, 16, 25)], "B": [(2, 3, 6), (4, 9, 36)]}
    assert f"{found['A'][0]}" == "4 (1–5)" and f"{found['B'][0].over(found['A'][0])}" == "1.2 (0.75–2)"


def test_a_benchmark_runs_under_its_older_name_and_refuses_options_that_it_lacks():
    command = [
        sys.executable,
        SCRIPTS / "bench_scheduler.py",
        "--rounds",
        "1",
        "--steps",
        "2",
        "--streams",
        "1",
    ]
    assert "| 30,000 | 1,000 |" in subprocess.check_output(command, text=True)
    assert subprocess.run([*command, "--model", "any"], capture_output=True).returncode == 2
