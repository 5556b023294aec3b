import codecs
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CLI, cli, parse_overrides, settings_with, shell

from srouda_core import load_model
from srouda_core.config.choices import Choices
from srouda_core.config.names import parse_eps
from srouda_core.config.params import Cell, Params, shipped, shipped_path
from srouda_core.config.schema import KINDS, Workload
from srouda_core.errors import UserError

CLEAN = "eps: 0.03137254901960784\npretrain:\n  lr: 0.001\n  steps: 1000\n"
TYPED = "eps: 8/255\npretrain:\n  lr: 1e-3\n  steps: 1e3\n"


def load(content, *assignments):
    Path("mine.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return Params.load(Path("mine.yaml"), parse_overrides(assignments))


@pytest.mark.parametrize(
    "content",
    [
        TYPED,
        TYPED.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + TYPED.encode(),
        TYPED.encode("utf-16"),
        TYPED.replace("/", " / "),
    ],
)
def test_files_as_people_save_them(content):
    assert load(content).settings("digits") == load(CLEAN).settings("digits")


@given(st.integers(0, 255))
def test_fractions_and_decimals_agree(levels):
    assert parse_eps(f"{levels}/255") == parse_eps(levels / 255) == levels / 255


@given(
    st.sampled_from(["eps", "effort", "pretrain.steps", "model", "evaluate.attacks", "data.kind", "preset"]),
    st.text(max_size=12),
)
def test_any_value_is_taken_or_refused_with_a_message(key, text):
    try:
        assert 0 <= settings_with(f"{key}={text}").eps <= 1
    except UserError as error:
        assert key in str(error)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("eps: 8", "eps: .* write 8/255"),
        ("eps: true", "eps: .*not a number"),
        ("epss: 0.1", "epss: unknown key. Did you mean 'eps'"),
        ("self_train: {stpes: null}", "self_train.stpes: unknown key. Did you mean 'steps'"),
        ("pretrain: {augment: {rotat: 1}}", "pretrain.augment.rotat: .*'rotate'"),
        ("pretrain: {steps: many}", "pretrain.steps: .*integer"),
        ("pretrain: {frozen: no}", "pretrain.frozen: .*boolean"),
        ("pretrain: {method: mmd}", "pretrain.method: .*'mdd'"),
        ("pretrain: 3", "pretrain"),
        ("preset: quick", "preset: .*fast, paper"),
        ("evaluate: {attacks: [pgd]}", "evaluate.attacks.0: .*not an attack"),
        ("students: {mine: {pretrain: {steps: 1}}}", "students.mine.pretrain: unknown key"),
        ("grid: {tasks: [{name: a, source: mnsit, target: usps}]}", "source of a: .*'mnist'"),
        ("grid: {tasks: [{name: a, source: mnist, targt: usps}]}", "grid.tasks.0.targt: .*'target'"),
        ("grid: {rows: [{name: a, teacher: dan, student: srouda}]}", "Add it to grid.teachers"),
        ("grid: {rows: [{name: 'a; rm', teacher: mdd, student: srouda}]}", "grid.rows.0.name"),
        ("grid: {seeds: [1, 1]}", "grid.seeds: '1' is there 2 times"),
        ("eps: 0.1\neps: 0.2", "duplicate key"),
        ("[1, 2]", "key: value"),
        ("a: &a [*a]", "limit"),
        pytest.param(
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
            "limit",
            id="merges",
        ),
        ("effort: 1e308", "effort: .*less than"),
        pytest.param("pretrain: {steps: %s}" % ("9" * 400), "pretrain.steps", id="long number"),
        pytest.param("eps: " + "9" * 5000, "not valid YAML", id="longer number"),
        pytest.param("#" * 2**21, "limit of 1 MB", id="huge"),
    ],
)
def test_mistakes_name_the_key_and_the_fix(content, message):
    with pytest.raises(UserError, match=message):
        load(content).grid()


def test_later_layers_win_and_null_is_the_recipe():
    content = "self_train: {steps: 7, batch: 9, lr: null}\nstudents: {mine: {self_train: {batch: 11, source_batch: 5}}}"
    settings = (
        load(content, "self_train.source_batch=3").settings("digits", Cell(None, 0, "", "mdd", "mine")).self_train
    )
    assert (settings.lr, settings.steps, settings.batch, settings.source_batch) == (
        settings_with().self_train.lr,
        7,
        11,
        3,
    )


def test_effort_scales_the_recipe_but_not_named_steps():
    settings = settings_with("effort=0.5", "pretrain.steps=10")
    assert (settings.pretrain.steps, settings.self_train.steps) == (10, settings_with().self_train.steps / 2)


@pytest.mark.parametrize(
    ("images", "on_gpu", "steps"),
    [(2, False, 500), (75, False, 1000), (900, False, 2000), (20_000, False, 4000), (900, True, 8000)],
)
def test_the_schedule_suits_the_data_and_the_device(images, on_gpu, steps):
    params = load("recipes: {fast: {photos: {self_train: {steps: 2000, usual_images: [300, 5000]}}}}")
    workload = Workload(images, on_gpu)
    assert params.settings("photos", workload=workload).self_train.steps == steps
    assert load("preset: paper").settings("photos", workload=workload).self_train.steps == 20_000


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_every_shipped_variant_is_valid_and_digits_flip_only_if_measured(preset):
    params = Params.load(overrides={"preset": preset})
    for kind in KINDS:
        for group in ("teachers", "students"):
            for name in shipped()[group]:
                settings = params.settings(kind, Cell(None, 0, **{group.removesuffix("s"): name}))
                assert settings.pretrain.augment.flip == settings.self_train.augment.flip == (kind != "digits")


@pytest.mark.parametrize("options", [["--set", "eps=8"], ["--method", "srouad"], ["--set", "eps"], ["--target", "ups"]])
def test_bad_settings_stop_before_any_work(options):
    assert "Error: " in cli("run", "--source", "mnist5k", "--target", "optdigits", "--out", "out", *options, status=2)
    assert not Path("out").exists()


@pytest.mark.parametrize("command", ["--help", "check"])
def test_help_and_checks_do_not_load_torch(command):
    assert " torch\n" not in shell(CLI[0], "-X", "importtime", CLI[1], command)


def test_params_yaml_stays_short():
    assert len(shipped_path().read_text(encoding="utf-8").splitlines()) < 300


@pytest.mark.parametrize("name", shipped()["tables"])
def test_every_ready_grid_is_valid(name):
    Path("data/mnist-m").mkdir(parents=True)
    assert Params(shipped() | {"grid": shipped()["tables"][name]}, {}).grid().rows


def test_null_on_the_command_line_is_the_recipes_value_or_the_default():
    content = "effort: 2\neps: 0.1\npretrain: {steps: 7, rma: 0.5, augment: {zoom: 0}}\nevaluate: {limit: 5}"
    keys = ["effort", "eps", "pretrain.steps", "pretrain.rma", "pretrain.augment", "evaluate.limit"]
    assert load(content, *(f"{key}=null" for key in keys)).settings("digits") == settings_with()


def test_a_misspelt_key_in_the_clones_own_file_is_refused(monkeypatch):
    Path("clone.yaml").write_text(shipped_path().read_text() + "\nefort: 2\n")
    monkeypatch.setattr("srouda_core.config.params.shipped_path", lambda: Path("clone.yaml"))
    with pytest.raises(UserError, match=r"efort: unknown key\. Did you mean 'effort'"):
        shipped.__wrapped__()


def test_a_mistyped_timm_tag_is_refused(quick_run):
    assert "Did you mean 'resnet18.tv_in1k'" in quick_run("--set", "model.backbone=resnet18.tv_in1", status=2)


def test_teacher_weights_are_used_or_refused(quick_run):
    quick_run()
    quick_run("--teacher-weights", "out/teacher.safetensors", "--set", "pretrain.steps=0", out="again")
    first, second = (load_model(f"{out}/teacher.safetensors").network.backbone[0].weight for out in ("out", "again"))
    assert first.equal(second)
    other = ["--set", "model.backbone=lenet", "--teacher-weights", "out/teacher.safetensors"]
    assert "does not fit" in quick_run(*other, out="other", status=2)


WORDS = [
    *":,[]{}-?#|>'\"\n\n  ",
    ": ",
    "&a ",
    "*a",
    "<<: ",
    "!!int ",
    "!!set ",
    "null",
    "1e999",
    "9" * 5000,
    "2025-13-45",
    "0",
    "-1",
]
WORDS += [*shipped(), "steps", "fast", "all", "digits", "augment", "mdd", "tasks", "rows", "name"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(WORDS), max_size=14).map("".join))
def test_any_params_file_is_taken_or_refused_with_a_message(content):
    with suppress(UserError):
        assert load(content).grid().rows


def test_a_textured_target_raises_the_recipes_rate_and_not_the_users():
    def rate(texture, **own):
        choices = Choices(kind="digits", shares={"texture": texture})
        return Params.load(None, {"self_train": own}).settings(choices).self_train.lr

    assert rate(1) == 4 * rate(0) and rate(1, lr=0.01) == 0.01
    assert rate(1, method="certified") == rate(0, method="certified")


def test_a_small_eps_gives_photos_another_student_at_its_own_rate_and_the_same_teacher():
    def settings(eps, kind="photos", **own):
        return Params.load(None, {"eps": eps, **own}).settings(kind)

    small, usual = settings("2/255"), settings("4/255")
    assert (small.self_train.backbone, usual.self_train.backbone) == ("dinov2", None)
    assert small.self_train.eps_margin > usual.self_train.eps_margin == 0
    assert (small.model, small.pretrain) == (usual.model, usual.pretrain)
    earlier = Choices(kind="photos", model={"backbone": "dinov2"})
    rates = {
        each.self_train.backbone_lr for each in (small, settings(0.1, earlier), settings(0.1, model=earlier.model))
    }
    assert len(rates) == 1 and rates.pop() < usual.self_train.backbone_lr / 10
    assert settings("2/255", earlier).self_train == small.self_train
    resnet = Choices(kind="photos", model={"backbone": "resnet18"})
    others = [{"kind": "thumbnails"}, {"kind": resnet}, {"preset": "paper"}, {"pretrain": {"backbone": "same"}}]
    others += [{"model": {"resolution": 56}}, {"model": {"weights": "resnet18.safetensors"}}]
    others.append({"self_train": {"method": "tarot", "robust_weights": "resnet18.pt"}})
    assert all(settings("2/255", **own).self_train.backbone is None for own in others)
