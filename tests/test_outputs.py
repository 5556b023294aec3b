"""Nothing of the user's is lost, and a folder holds all of one run."""

import errno
import itertools
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support import QUICK, QUICK_SETTINGS, ROOT, cli, metrics_of, shell, write_digit_folder

from srouda_core import UserError, adapt, hardware, predict
from srouda_core.models.layout import pays
from srouda_core.run_folder import RunFolder

OLD = {"report.html": "old", "data/a/0.safetensors": "old", "data/a/1.safetensors": "old"}
NEW = {"report.html": "new", "data/a/0.safetensors": "new", "figures/x.svg": "new"}
CHANGING = ("replace", "symlink", "link", "unlink", "mkdir", "rmdir")


def publish(files, out):
    stage = Path(f"stage-{files['report.html']}")
    folder = RunFolder(Path(out), ["report.html", "data", "figures"])
    with folder.claimed():
        folder.publish({name: stage / name for name in folder.results})


def contents(out):
    return {
        path.relative_to(out).as_posix(): path.read_text()
        for path in Path(out).glob("[!.]*/**/[!.]*")
        if path.is_file()
    } | {path.name: path.read_text() for path in Path(out).glob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(("failure", "links"), [("once", True), ("once", False), ("full disk", True), ("kill", True)])
def test_a_failure_at_any_step_of_publishing_leaves_all_of_one_run(monkeypatch, failure, links):
    for files in (OLD, NEW):
        for name, text in files.items():
            Path(f"stage-{text}", name).parent.mkdir(parents=True, exist_ok=True)
            Path(f"stage-{text}", name).write_text(text)
    if not links:
        monkeypatch.setattr(os, "symlink", lambda *_, **__: Path("no links here").stat())
    for moment in itertools.count():
        out, calls, left = f"out{moment}", itertools.count(), []
        publish(OLD, out)

        def failing(call, moment=moment, calls=calls, out=out, left=left):
            def guarded(*arguments, **options):
                if (number := next(calls)) == moment:
                    left.append(contents(out))  # what a kill at this moment would leave
                if number == moment or (number > moment and failure != "once"):
                    raise SystemExit if failure == "kill" else OSError(errno.ENOSPC, "No space left")
                return call(*arguments, **options)

            return guarded

        with monkeypatch.context() as patch, suppress(OSError, SystemExit):
            for name in CHANGING:
                patch.setattr(os, name, failing(getattr(os, name)))
            publish(NEW, out)
        if not left:
            break
        assert contents(out) in (OLD, NEW) and (not links or left[0] in (OLD, NEW)), moment
        publish(NEW, out)
        assert contents(out) == NEW and not any(path.is_symlink() for path in Path(out).rglob("*"))
    assert moment > 40


def test_a_failure_at_any_write_of_a_run_leaves_the_last_one_and_the_next_completes(folders, monkeypatch):
    monkeypatch.setattr("srouda_core.reporting.page.figures_of", lambda _: {"plot": "<svg/>"})
    adapt(*folders, settings=QUICK_SETTINGS)
    real, failed = os.replace, set()

    def results():
        return {path: path.read_bytes() for path in Path("out").glob("[!.]*") if path.is_file()}

    def failing(draft, path):
        if (place := (Path(path).parent.name.partition("-")[0], Path(path).name)) not in failed and "stages" in str(
            path
        ):
            failed.add(place)
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        return real(draft, path)

    before = results()
    monkeypatch.setattr(os, "replace", failing)
    while True:
        try:
            assert adapt(*folders, settings=QUICK_SETTINGS | {"data.size": 16}).model.input_shape == (1, 16, 16)
            break
        except UserError as error:
            assert "No space" in str(error) and results() == before
    assert len(failed) > 15


@pytest.mark.parametrize("out", ["source", "target/results", "link/deep"])
def test_an_output_inside_an_input_is_refused_before_anything_is_written(quick_run, out):
    Path("link").symlink_to("target")
    before = sorted(Path().rglob("*"))
    assert "lies in the input" in quick_run(out=out, status=2) and sorted(Path().rglob("*")) == before


def test_a_command_replaces_only_files_of_its_own_kind(quick_run):
    quick_run()
    model = "out/model.safetensors"
    commands = {
        "labels.csv": ["predict", model, "target"],
        "metrics.json": ["evaluate", "--model", model],
    }
    for name, command in commands.items():
        cli(*command, "--out", name), cli(*command, "--out", name)
    for name, command in (commands | {"model.onnx": ["export", model], "times.json": ["bench"]}).items():
        Path(name).write_text("path,label\nmine\n")
        assert "did not write it" in cli(*command, "--out", name, status=2) and "mine" in Path(name).read_text()
    cli("evaluate", "--model", model, "--out", "out/metrics.json", status=2)
    cli("predict", model, "target", "--out", "target/labels.csv", status=2)
    assert "another command" in cli("dial", "--out", "out", status=2)
    assert "results of a `run`" in cli("report", status=2)
    assert "setup" in metrics_of(Path("out"))


@pytest.mark.parametrize("protocol", ["inductive", "transductive"])
def test_the_users_sorting_is_never_touched_and_leads_to_an_accuracy(quick_run, protocol):
    target = write_digit_folder(Path("cameras"), 300, ["cam1", "cam2"])
    quick_run("--set", f"data.protocol={protocol}", target=target)
    originals = dict(line.split(",") for line in Path("out/to-label/originals.csv").read_text().splitlines()[1:])
    assert all(Path("out/to-label", name).read_bytes() == Path(path).read_bytes() for name, path in originals.items())
    for name in list(originals)[:3]:
        shutil.move(f"out/to-label/{name}", "out/to-label/one")
    before = {path: path.stat().st_mtime_ns for path in Path("out/to-label").rglob("*")}
    quick_run("--set", f"data.protocol={protocol}", "--seed", 1, target=target)
    assert {path: path.stat().st_mtime_ns for path in Path("out/to-label").rglob("*")} == before
    cli("evaluate", "--model", "out/model.safetensors", "--target", "out/to-label", "--out", "metrics.json")
    assert metrics_of(Path())["n"] == 3


# The command line, refusing what Windows refuses.
STRICT = f"""
import os, sys
sys.path.insert(0, {str(ROOT)!r})

def held():
    mapped = [line.split(None, 5)[-1].strip() for line in open("/proc/self/maps", errors="replace")]
    paths = mapped + [os.path.realpath(f"/proc/self/fd/{{fd}}") for fd in os.listdir("/proc/self/fd")]
    return [path for path in paths if path.startswith(os.getcwd()) and os.path.isfile(path) and path[-4:] != "lock"]

def hook(event, arguments):
    if event == "os.symlink":
        raise PermissionError(1, "A required privilege is not held")
    if event in ("os.rename", "os.remove", "shutil.rmtree"):
        for name in arguments[: 2 if event == "os.rename" else 1]:
            for path in held():
                below = (path + "/").startswith(os.path.abspath(name) + "/")
                if below or (os.path.isfile(name) and os.path.samefile(path, name)):
                    os.write(2, f"{{event}} of {{name}} while {{path}} is open".encode())
                    os._exit(99)

sys.addaudithook(hook)
from stages.app import main
for line in open("commands").read().splitlines():
    sys.argv[1:] = line.split()
    try:
        main()
    except SystemExit as exit:
        assert not exit.code, line
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_whole_run_keeps_windows_rules():
    for name, start in (("source", 0), ("target", 300)):
        write_digit_folder(Path(name), start, ["zéro", "一", "two"])
    run = " ".join(["run --source source --target target --out out", *QUICK])
    evaluate = "evaluate --model out/model.safetensors --target target --out metrics.json"
    commands = [run, f"{run} --set data.size=16", evaluate, "predict out/model.safetensors target --out labels.csv"]
    Path("commands").write_text("\n".join(commands)), Path("strict.py").write_text(STRICT), Path("tmp").mkdir()
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TMPDIR": str(Path("tmp").absolute())}
    assert "ε = 8/255" in shell(sys.executable, "strict.py", **ascii_only)
    assert all("一" in Path(name).read_text(encoding="utf-8") for name in ("out/report.html", "labels.csv"))


def test_the_device_can_be_named(quick_run, student, monkeypatch):
    assert "--device: 'tpu' is not here" in quick_run("--device", "tpu", status=2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert hardware.pick_device().type == "mps"
    with hardware.use_device("cpu"):
        assert hardware.pick_device().type == "cpu"
    assert len(list(predict(student, torch.rand(2, 1, 32, 32), device="cpu"))) == 2


@pytest.mark.parametrize(("side", "expected"), [(32, 128), (224, 55), (2048, 1)])
def test_cpu_chunks_of_a_cheap_model_stay_under_32_mebibytes(side, expected):
    assert hardware.chunk_size(torch.empty(0, 3, side, side), activations=1) == expected


def test_gpu_chunks_follow_the_cards_memory_and_old_cards_compute_in_fp32(monkeypatch):
    images, sizes = torch.empty(1, 3, 224, 224, device="meta"), []
    for gigabytes in (4, 80):
        monkeypatch.setattr(hardware, "gpu_memory", lambda _device, size=gigabytes << 30: size)
        sizes.append(hardware.chunk_size(images))
    assert sizes == [8, 178]
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    assert hardware.pick_precision(torch.device("cuda")) == torch.float32


def test_a_cpu_without_bf16_gets_neither_it_nor_the_special_layout(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert not hardware.cpu_has_bf16.__wrapped__() and not pays(torch.zeros(16, 1, 4, 4))
