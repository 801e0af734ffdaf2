"""The benchmarks must keep running. Their figures are not tested."""

import json
import sys

from support import ROOT, run


def test_the_gpu_check_passes_on_the_cpu(tmp_path):
    run([sys.executable, ROOT / "benchmarks/gpu_check.py", "--json", tmp_path / "out.json"])
    assert [each["passed"] for each in json.loads((tmp_path / "out.json").read_text())["results"].values()] == [
        True
    ] * 6


def test_the_benchmark_writes_its_table(tmp_path):
    line = [sys.executable, ROOT / "benchmarks/run.py", "--only", "loader,export", "--sizes", "small", "--steps", 1]
    assert "load and mirror" in run([*line, "--json", tmp_path / "out.json"])
    assert [row["seconds"] > 0 for row in json.loads((tmp_path / "out.json").read_text())["rows"]] == [True, True]
