import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import (
    QUICK,
    QUICK_VALUES,
    ROOT,
    Interrupting,
    Notes,
    cli,
    metrics_of,
    read_json,
    same_weights,
    settings_with,
    shell,
    small_task,
)
from torch import nn

from srouda_core import load_model
from srouda_core.attacks.ascent import input_gradient, margin
from srouda_core.config.schema import Optimiser
from srouda_core.errors import DivergedError, UserError
from srouda_core.files import fingerprint
from srouda_core.hardware import pick_device
from srouda_core.methods.base import Setup, Trainable
from srouda_core.methods.students.srouda import SRoUDA
from srouda_core.methods.table import STUDENTS, TEACHERS
from srouda_core.methods.views import PixelViews
from srouda_core.models.backbones import build_backbone
from srouda_core.models.classifier import Classifier
from srouda_core.models.frozen import Frozen
from srouda_core.training import loop as loop_module
from srouda_core.training.building import new_model
from srouda_core.training.loop import Loop
from srouda_core.training.optimisers import ScheduledOptimiser
from srouda_core.training.records import TrainingState
from srouda_core.training.sampler import Sampler
from srouda_core.training.trainer import Trainer

# The command line, saving after every step.
EAGER = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from srouda_core.training import group, loop
loop.SAVE_SECONDS, loop.SAVE_COST = 0, 1e9
run = loop.Loop.run
def keeping_weights(self, *arguments):
    history = run(self, *arguments)
    from safetensors.torch import save_file
    state = {{key: value.contiguous() for key, value in self.method.state_dict().items()}}
    save_file(state, f"{{self.name}}-{{group.rank()}}.safetensors")
    return history
loop.Loop.run = keeping_weights
from stages.app import main
main()
"""


def train(folder, *assignments, progress=None):
    settings = settings_with(*QUICK_VALUES, *assignments)
    trainer = Trainer(settings, small_task(), fingerprint(settings), {}, Path("cache"), progress or Notes())
    if not Path(folder, "teacher").exists():
        trainer.pretrain(Path(folder, "teacher"))
    trainer.self_train(Path(folder, "teacher/teacher.safetensors"), Path(folder, "student"))
    return Path(folder, "student/model.safetensors")


def srouda(*assignments):
    settings, data = settings_with(*QUICK_VALUES, *assignments), small_task()
    student, teacher = (new_model(settings, data, True) for _ in range(2))
    return SRoUDA(Setup(settings, data, student, PixelViews(teacher, settings.pretrain)))


@given(st.integers(1, 40), st.integers(2, 50))
def test_sampler_shows_each_image_once_an_epoch(images, batch):
    sampler = Sampler(images, batch, 0)
    seen = torch.cat([sampler.indices(step) for step in range(images)])
    assert all(sorted(epoch.tolist()) == list(range(images)) for epoch in seen.split(images))
    assert torch.equal(Sampler(images, batch, 0).indices(images - 1), seen[-batch:])


@pytest.mark.parametrize(
    "assignments",
    [
        *([f"pretrain.method={name}"] for name in TEACHERS),
        *([f"self_train.method={name}"] for name in STUDENTS if name not in ("srouda", "uda")),
        ["preset=paper", "self_train.attack_steps=2"],
        ["self_train.optimiser=muon", "self_train.eps_warmup=0"],
        [
            "pretrain.backbone=lenet",
            "pretrain.frozen=true",
            "pretrain.neighbours=3",
            "self_train.distil=1",
            "self_train.borrow=0.5",
        ],
    ],
    ids=" ".join,
)
def test_every_method_resumes_to_the_weights_of_an_unbroken_run(monkeypatch, assignments):
    monkeypatch.setattr(loop_module, "SAVE_SECONDS", 0)
    monkeypatch.setattr(loop_module, "SAVE_COST", 1e9)
    assignments = [*assignments, "pretrain.steps=5", "self_train.steps=5", "self_train.meta_every=2"]
    progress = Interrupting("pretrain" if assignments[0].startswith("pretrain") else "self-train")
    with pytest.raises(KeyboardInterrupt):
        train("broken", *assignments, progress=progress)
    resumed = train("broken", *assignments, progress=progress)
    assert "resuming from step 2" in progress.text
    assert resumed.read_bytes() == train("whole", *assignments).read_bytes()
    assert (
        read_json(resumed.parent / "history.json")["losses"] == read_json(Path("whole/student/history.json"))["losses"]
    )


def kill_during_self_training(command, out):
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    while not list(Path(out).glob(".srouda/resume/*/self-train.safetensors")):
        assert process.poll() is None
        time.sleep(0.01)
    # torchrun passes a SIGTERM on to its workers, which die at once; a SIGKILL would leave them running.
    process.send_signal(signal.SIGTERM if "torch.distributed.run" in command else signal.SIGKILL)
    process.wait()


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(folders, quick_run):
    Path("eager.py").write_text(EAGER)
    options = ["--set", "self_train.steps=60"]
    command = [
        sys.executable,
        "eager.py",
        "run",
        "--source",
        folders[0],
        "--target",
        folders[1],
        "--out",
        "killed",
        *QUICK,
        *options,
    ]
    kill_during_self_training(command, "killed")
    assert "resuming from step" in quick_run(*options, out="killed")
    quick_run(*options, out="whole")
    assert Path("killed/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_two_processes_train_resume_and_agree(folders, monkeypatch):
    Path("eager.py").write_text(EAGER)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    steps = [*QUICK, "--set=pretrain.steps=40", "--set=self_train.steps=40"]
    if torch.cuda.device_count() == 1:  # each process needs a GPU of its own
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [*launch, "eager.py", "run", "--source", folders[0], "--target", folders[1], "--out", "out", *steps]
    kill_during_self_training(command, "out")
    assert "resuming from step" in shell(*command)
    assert all(same_weights(f"{name}-0.safetensors", f"{name}-1.safetensors") for name in ("pretrain", "self-train"))
    assert metrics_of(Path("out"))["clean"] > 0.75


def test_target_labels_never_reach_training(folders, quick_run):
    quick_run(out="labelled")
    files = sorted(folders[1].glob("*/*"))
    for name, places in {"shuffled": ["zero", "one", "two", "two"], "flat": ["."]}.items():
        for number, file in enumerate(reversed(files)):
            Path(name, places[number % len(places)]).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, Path(name, places[number % len(places)], f"{number}.png"))
        quick_run(target=name, out=f"{name}-out")
        for file in ("model.safetensors", "teacher.safetensors"):
            assert Path(f"{name}-out", file).read_bytes() == Path("labelled", file).read_bytes()


def test_training_runs_with_the_test_splits_gone():
    cli("prepare")
    data = Path("out/data/mnist5k-optdigits")
    shutil.rmtree(data / "target_test"), shutil.rmtree(data / "source_test")
    assert all(list(load_file(shard)) == ["images"] for shard in data.glob("target_train/*"))
    cli("pretrain", *QUICK), cli("self-train", *QUICK)
    assert load_model("out/students/mnist5k-optdigits/srouda/0/model.safetensors").classes == list("0123456789")


@pytest.mark.parametrize("form", ["exact", "scalar"])
def test_the_students_source_loss_moves_the_teacher(form):
    def teacher_after(*assignments):
        torch.manual_seed(0)
        method = srouda("self_train.meta_every=1", *assignments)
        Loop("self-train", method, 3, 0).run()
        return method.teacher.head.linear.weight

    assert not torch.equal(
        teacher_after(f"self_train.meta={form}"), teacher_after(f"self_train.meta={form}", "self_train.meta_weight=0")
    )


def test_a_nan_stops_the_run_and_keeps_the_last_good_state(monkeypatch):
    monkeypatch.setattr(loop_module, "SAVE_SECONDS", 0)
    monkeypatch.setattr(loop_module, "SAVE_COST", 1e9)
    method, factor = srouda(), torch.ones((), device=pick_device())
    method.view = lambda batch, _=None: batch.images * factor

    def poison(done):
        if done == 3:
            factor.fill_(torch.nan)

    with pytest.raises(DivergedError, match="self-train stopped at step 4"):
        Loop("self-train", method, 500, 0, state_file=Path("state")).run(poison)
    record, tensors = TrainingState.read(Path("state"))
    assert record.index == 3 and all(tensor.isfinite().all() for tensor in tensors.values())


class Overfitted(nn.Module):
    """Wrong only in a narrow band at half of ε, which one long step jumps over and short steps find."""

    def forward(self, images):
        distance = (images - 0.5).abs().flatten(1).mean(1, keepdim=True) / (8 / 255)
        return torch.cat([(distance - 0.3).abs() - 0.25, torch.zeros_like(distance)], 1)


def test_catastrophic_overfitting_is_detected_and_lengthens_the_attack():
    method = srouda("self_train.eps_warmup=0")
    loop, images = Loop("self-train", method, 10, 0), torch.full((16, 1, 32, 32), 0.5, device=pick_device())
    method.adversary.review(images, loop)
    assert method.adversary.steps == 1
    method.adversary.attack.frozen.module = Overfitted()
    method.adversary.review(images, loop)
    assert method.adversary.steps == 3 and "goes on with 3 steps" in loop.history.notes[0]


def test_layer_decay_and_clipping_scale_a_step_as_stated():
    model = nn.ModuleDict(
        {"backbone": nn.ParameterList(torch.zeros(1) for _ in range(12)), "head": nn.Linear(4, 1, False)}
    )
    nn.init.zeros_(model.head.weight)
    rates = {"lr": 1, "backbone_lr": 0.1, "layer_decay": 0.5, "clip": 1}
    settings = Optimiser(optimiser="sgd", weight_decay=0, schedule="constant", **rates)
    sum(parameter.sum() for parameter in model.parameters()).backward()  # sixteen ones: a norm of four
    ScheduledOptimiser(Trainable(settings, [model])).step(0, 1)
    first_step = -1.9 / 4  # of Nesterov's momentum
    assert model.head.weight[0].tolist() == pytest.approx([first_step] * 4, rel=1e-4)
    expected = [first_step * 0.1 * 0.5**depth for depth in reversed(range(12))]
    assert [weight.item() for weight in model.backbone] == pytest.approx(expected, rel=1e-4)


def test_a_mirrored_model_is_saved_as_the_mean_over_both_views():
    model, images = load_model(train("run", "model.mirror=true")), torch.rand(3, *small_task().input_shape)
    assert torch.allclose(model(images), (model.network(images) + model.network(images.flip(3))) / 2, atol=1e-5)
    frozen = Frozen(model, torch.float32, images[:1])
    assert frozen.module is not model and torch.allclose(frozen(images), model(images), atol=1e-4)


def test_a_dead_zone_is_saved_and_cuts_pixels_but_not_gradients():
    model = load_model(train("run", "eps=0.1", "self_train.dead_zone=2"))
    plain = Classifier(replace(model.architecture, dead_zone=0)).eval()
    plain.load_state_dict(model.state_dict())
    images, labels = torch.rand(3, *model.input_shape), torch.arange(3)
    frozen = Frozen(model, torch.float32, images[:1])
    assert frozen.module is not model
    expected = input_gradient(plain, margin, images.clamp(0.2, 0.8), labels)
    for each in (model, frozen):
        for ours, theirs in zip(input_gradient(each, margin, images, labels), expected, strict=True):
            assert (ours - theirs).norm() < 2e-3 * theirs.norm()


def test_weights_of_the_robustness_library_load_and_strangers_are_refused():
    import torchvision

    state = torchvision.models.resnet18().state_dict()
    wrapped = {f"module.{part}.{key}": value for key, value in state.items() for part in ("model", "attacker.model")}
    torch.save({"model": wrapped, "epoch": 3}, "robust.ckpt")
    assert torch.equal(build_backbone("resnet18", 3, 32, "robust.ckpt").module.conv1.weight, state["conv1.weight"])
    save_file({key: value for key, value in state.items() if "layer4" not in key}, "short.safetensors")
    with pytest.raises(UserError, match="keys do not match, such as layer4"):
        build_backbone("resnet18", 3, 32, "short.safetensors")


@pytest.mark.cuda
@pytest.mark.parametrize("assignments", [[], ["preset=paper"]])
def test_a_step_on_the_gpu_never_waits_for_it(assignments):
    method = srouda("self_train.meta_every=1", *assignments)
    loop = Loop("self-train", method, 10, 0)
    with loop.running():
        loop.advance()
        torch.cuda.set_sync_debug_mode("error")
        try:
            loop.advance()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.is_cuda and parameter.isfinite().all() for parameter in method.parameters())


@pytest.mark.cuda
def test_attacks_on_the_gpu_match_the_cpu(student, test_set):
    from support import whole

    from srouda_core import attack

    def robust(device):
        model, (images, labels) = student.to(device), (part.to(device) for part in whole(test_set))
        return (model(attack(model, images, labels, "pgd20", 0.06)).argmax(1) == labels).float().mean().item()

    assert robust("cuda") == pytest.approx(robust("cpu"), abs=0.02)


def test_weights_in_the_hubs_cache_need_no_network(monkeypatch, tmp_path):
    import huggingface_hub
    import timm
    from safetensors.torch import save_file

    weights, home = timm.create_model("test_resnet").state_dict(), tmp_path / "models--timm--test_resnet.r160_in1k"
    (home / "snapshots/main").mkdir(parents=True)
    save_file(weights, home / "snapshots/main/model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", None)
    built = build_backbone("test_resnet.r160_in1k", 3, 32, "pretrained").module.state_dict()
    assert all(torch.equal(value, weights[key]) for key, value in built.items())
