import os

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings
from support import QUICK, cli, write_digit_folder

from srouda_core import load_model
from srouda_core.data.shards import ImageSet

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))
        if item.get_closest_marker("data") and "SROUDA_DATA" not in os.environ:
            item.add_marker(pytest.mark.skip(reason="SROUDA_DATA is not set"))


@pytest.fixture(autouse=True)
def _fresh(monkeypatch, tmp_path, request):
    if not request.node.get_closest_marker("draws"):  # plots would take a third of a short run
        monkeypatch.setattr("srouda_core.reporting.figures._svg", lambda *_: "<svg/>")
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True  # as the command line has it
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SROUDA_CACHE", raising=False)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a short but real run, which the workers share."""
    base = tmp_path_factory.getbasetemp()
    out = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trained"
    values = ["pretrain.steps=180", "self_train.steps=150", "pretrain.batch=32", "self_train.batch=32"]
    values += ["pretrain.measure=false", "evaluate.sample=16", "self_train.snapshots=2"]
    with FileLock(out.with_suffix(".lock")):
        if not (out / "metrics.json").exists():
            cli(
                "run",
                "--source",
                "mnist5k",
                "--target",
                "optdigits",
                "--out",
                out,
                *(f"--set={each}" for each in values),
            )
    return out


@pytest.fixture
def student(trained):
    return load_model(trained / "model.safetensors")


@pytest.fixture
def test_set(trained):
    return ImageSet.open(trained / "data/target_test")


@pytest.fixture
def folders(tmp_path):
    """A source and a target of three classes."""
    return write_digit_folder(tmp_path / "source", 0), write_digit_folder(tmp_path / "target", 300)


@pytest.fixture
def quick_run(folders, tmp_path):
    def run(*options, source=folders[0], target=folders[1], out=tmp_path / "out", status=0):
        return cli("run", "--source", source, "--target", target, "--out", out, *QUICK, *options, status=status)

    return run
