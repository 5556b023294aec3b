import json
import re
from pathlib import Path

import pytest
from support import cli

from srouda_core.benchmark.timing import Timing, comparison


def test_the_ratio_is_against_the_fastest_peers_median():
    timings = {"srouda": Timing([1, 2, 9], None), "slow": Timing([20], None), "fast": Timing([5, 6, 7], None)}
    row = comparison("work", timings, images=10)
    assert (row["peer"], row["ratio"], row["images_per_second"]) == ("fast", 3, 5)


def test_bench_writes_its_timings(monkeypatch):
    monkeypatch.setattr("srouda_core.benchmark.steps.STEPS_A_ROUND", 1)
    Path("params.yaml").write_text("self_train: {batch: 8}")
    cli("bench", "--only", "step", "--rounds", 1, "--out", "bench.json")
    (row,) = json.loads(Path("bench.json").read_text())["rows"]
    ours, plain = (row["timings"][name]["seconds"][0] for name in ("srouda", "plain loop"))
    assert row["ratio"] == pytest.approx(plain / ours) and row["matmul_share"] > 0


def test_strength_shows_each_attack_beside_its_like(trained):
    output = cli(
        "bench",
        "--only",
        "strength",
        "--model",
        trained / "teacher.safetensors",
        "--target",
        "optdigits",
        "--eps",
        "0.05",
        "--limit",
        100,
    )
    for name in ("fgsm", "pgd20", "cw"):
        clean, ours, peer = map(float, re.search(rf"{name} +0.05 +(\S+) +(\S+) +(\S+)", output).groups())
        assert ours <= peer + 2 and peer < clean - 10


def test_verdicts_are_timed_where_about_half_of_the_images_stand(trained):
    model = ["--model", trained / "model.safetensors", "--target", "optdigits"]
    cli("bench", "--only", "verdicts", *model, "--limit", 40, "--rounds", 1, "--out", "bench.json")
    (row,) = json.loads(Path("bench.json").read_text())["rows"]
    assert 8 <= row["standing"]["srouda"][0] <= row["standing"]["torchattacks"][0] + 1 <= 33
