"""Folders and label files become one table of paths, classes and splits."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import QUICK_SETTINGS, Notes, cli, metrics_of, prepared, write_digit_folder

from srouda_core import UserError, adapt
from srouda_core.data.folders import folder_table
from srouda_core.data.label_files import file_table

ROWS = [
    (f"{name}-{number}.png", label) for name, label in (("a", "desk lamp"), ("b", "sofa, red")) for number in range(3)
]


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def cells(*folders, classes=(), notes=None):
    """The class and split of an image in each folder."""
    touch(*(f"root/{folder}/x.png" for folder in folders))
    rows = {
        str(row.path.parent.relative_to("root")): row[1:]
        for row in folder_table(Path("root"), classes, notes or Notes()).rows
    }
    return [rows[folder] for folder in folders]


@pytest.mark.parametrize(
    ("folders", "classes", "expected"),
    [
        ("train/cat train/dog test/cat", (), [("cat", "train"), ("dog", "train"), ("cat", "test")]),
        ("x/seg_train/a x/seg_train/b x/val2017/a", (), [("a", "train"), ("b", "train"), ("a", "val")]),
        ("cat/train cat/test dog/train", (), [("cat", "train"), ("cat", "test"), ("dog", "train")]),
        ("batch1/cat batch1/dog batch2/cat", (), [("cat", None), ("dog", None), ("cat", None)]),
        ("bus car train", (), [("bus", None), ("car", None), ("train", None)]),
        ("train/bus train/train test/bus", ("bus", "train"), [("bus", "train"), ("train", "train"), ("bus", "test")]),
        ("train/bus train/car", ("bus", "car", "train"), [("bus", "train"), ("car", "train")]),
        ("train test", ("bus", "train"), [(None, "train"), (None, "test")]),
        ("cam1/cat cam2/dog", ("cat", "dog"), [("cat", None), ("dog", None)]),
        ("may/1 june/2", tuple("0123"), [("may", None), ("june", None)]),
        ("A a", (), [("A", None), ("a", None)]),
    ],
)
def test_layouts(folders, classes, expected):
    assert cells(*folders.split(), classes=classes) == expected


def test_layouts_that_could_be_read_two_ways_are_named():
    cells("lab/cat", "lab/dog", "field/cat", "field/dog", notes=(notes := Notes()))
    assert "taken to be field, lab" in notes.text
    with pytest.raises(UserError, match="such as root/train"):
        cells("train/cat", "test/cat")


def labels_of(names, classes):
    touch(*(f"root/{name}/x.png" for name in names))
    table = folder_table(Path("root"), classes, Notes())
    return dict(zip((row.name for row in table.rows), table.labels(classes, {}, Notes()), strict=True))


@pytest.mark.parametrize(
    ("names", "classes", "expected"),
    [("a A dog", "A a Dog", [1, 0, 2]), ("A a", "A B", [0, -2]), ("01 02", "1 2", [0, 1])],
)
def test_case_is_ignored_only_where_that_is_unambiguous(names, classes, expected):
    assert labels_of(names.split(), classes.split()) == dict(zip(names.split(), expected, strict=True))


def test_a_name_that_could_be_two_classes_is_refused():
    with pytest.raises(UserError, match="could be the class Ab or aB"):
        labels_of(["ab", "c"], ["Ab", "aB", "c"])


def test_links_count_once_and_names_need_not_be_utf8():
    touch("root/cat/x.png", os.fsdecode(b"root/caf\xe9/\xff.png"), "outside/y.png", "beside.png")
    for link, real in {
        "a-link": "cat",
        "cat/again.png": "x.png",
        "dog": "../outside",
        "pup": "../outside",
        "up": "..",
    }.items():
        Path("root", link).symlink_to(real)
    assert sorted(row.name for row in folder_table(Path("root"), (), Notes()).rows) == ["caf\\xe9", "cat", "dog"]


@pytest.mark.draws
def test_a_run_takes_names_that_are_not_utf8():
    names = [os.fsdecode(name) for name in (b"z\xe9ro", b"one", b"two")]
    source, target = (
        write_digit_folder(Path(os.fsdecode(name)), start, names) for name, start in ((b"\xe9", 0), (b"t", 300))
    )
    result = adapt(source, target, settings=QUICK_SETTINGS)
    assert result.model.classes == ["one", "two", "z\\xe9ro"] and result.metrics["clean"] is not None


def test_a_folder_named_like_a_data_set_is_never_passed_over(folders):
    folders[1].rename("optdigits")
    with pytest.raises(UserError, match=r"\./optdigits .*named:optdigits"):
        prepared("source", "optdigits", "out")
    sizes = [len(prepared("source", name, "out")[0]["target_train"]) for name in ("./optdigits", "named:optdigits")]
    assert sizes[0] < 36 and sizes[1] == 1438


def saved(header, line, encoding="utf-8", ending="\n", name="labels.csv"):
    touch(*(f"images/{file}" for file, _ in ROWS))
    lines = [
        line.format(file, label, stem=file[:-4], n=n, k=n // 3, big=file.upper())
        for n, (file, label) in enumerate(ROWS)
    ]
    Path(name).write_bytes(ending.join([*header, *lines, ""]).encode(encoding))
    return file_table(Path(name))


@pytest.mark.parametrize(
    "form",
    [
        ([], 'images/{},"{}"'),
        (["file,label"], '"images/{}", "{}"'),
        (["Labels, March", "", "Image;Class"], "images/{};{}", "utf-8-sig", "\r\n"),
        (["sep=;", "Bild;Klasse;;", ";;;"], "images\\{};{};;\r;;;", "utf-8", "\r"),
        (["path\tlabel"], "images/{}\t{}", "utf-16"),
        ([",filename,width,LABEL"], '{n},{},{n}0,"{}"'),
        (["id,breed"], '{stem},"{1}"'),
        (["label|image"], " {1} | ./images/{0} "),
        (["path,label_id,label_name"], 'images/{},{k},"{}"'),
        ([], 'IMAGES/{big},"{1}"'),
        (["# mine", "path label"], "images/{} {}", "utf-8", "\n\n", "list.txt"),
    ],
)
def test_label_files_as_people_save_them(form):
    assert [(row.path.as_posix(), row.name) for row in saved(*form).rows] == [
        (f"images/{file}", label) for file, label in ROWS
    ]


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ((["file,room,owner"], "images/{},{k},{n}"), "room, owner could hold the classes"),
        (([], "/home/other/{} {k}"), "absolute paths"),
        (([], "C:\\data\\{},{k}"), "absolute paths"),
        ((["images/a-0.png,7"], "images/{},{k}"), "line 2: .* another label"),
        ((["images/gone.png,1"], "images/{},{k}"), "line 1: 'images/gone.png'"),
        ((["file,label,split", "images/a-0.png,0,train"], "images/{},{k},tset"), "line 3: 'tset' is no split"),
        ((["é"], "images/{},{k}", "cp1252"), "UTF-8"),
        ((["a,b"], "{n}x,{k}"), "names no image"),
    ],
)
def test_what_is_ambiguous_or_wrong_gets_one_message(form, message):
    with pytest.raises(UserError, match=message) as refusal:
        saved(*form)
    assert "\n" not in str(refusal.value)


def test_a_split_column_missing_labels_and_kaggles_folders():
    touch("train/1.jpg", "train/2.jpg", "train/3.jpg", "test/1.jpg", "test/2.jpg", "test/3.jpg")
    Path("train.csv").write_text("id,label,split\n1,0.0,train\n2,1.0,Valid\n3,,train\n")
    rows = [(row.path.as_posix(), *row[1:]) for row in file_table(Path("train.csv")).rows]
    assert rows == [("train/1.jpg", "0", "train"), ("train/2.jpg", "1", "val"), ("train/3.jpg", None, "train")]
    with pytest.raises(UserError, match="could name images in test or in train"):
        file_table(Path("train.csv").rename("labels.csv"))


def numbered(name, **numbers):
    touch(*(f"{name}/{folder.partition('_')[0]}/{folder}.png" for folder in numbers))
    lines = (f"{name}/{folder.partition('_')[0]}/{folder}.png {number}\n" for folder, number in numbers.items())
    Path(f"{name}.txt").write_text("".join(lines))
    return file_table(Path(f"{name}.txt"))


@pytest.mark.parametrize(
    ("target", "expected", "note"),
    [
        ({"n1": 0, "n2": 1, "n3": 2}, "fox cat dog", ""),
        ({"all_a": 2, "all_b": 1}, "dog cat", ""),
        ({"n1": 0, "n3": 2}, "fox dog", ""),
        ({"fox": 0, "dog": 1}, "fox dog", "numbers dog differently"),
    ],
)
def test_numbered_lists_are_matched_by_name_or_else_by_number(target, expected, note):
    source, notes = numbered("s", fox=0, cat=1, dog=2), Notes()
    labels = numbered("t", **target).labels(source.classes(), source.numbers, notes)
    assert [source.classes()[label] for label in labels] == expected.split() and note in notes.text


def test_numbers_that_may_have_shifted_are_refused():
    source = numbered("s", fox=0, cat=1, dog=2)
    with pytest.raises(UserError, match="may have shifted"):
        numbered("t", n1=0, n3=1).labels(source.classes(), source.numbers, Notes())


def test_a_model_remembers_its_sources_numbers(folders):
    write_digit_folder(Path("other"), 600, ["n0", "n1", "n2"])
    for name in ("source", "other"):
        Path(f"{name}.txt").write_text("".join(f"{file} {file.name[0]}\n" for file in Path(name).glob("*/*")))
    adapt("source.txt", "target", settings=QUICK_SETTINGS)
    cli("evaluate", "--model", "out/model.safetensors", "--target", "other.txt", "--out", "metrics.json")
    assert metrics_of(Path())["n"] == 36 and metrics_of(Path())["clean"] is not None


PIECES = [
    *",;\t| \"'\r\n\n\n#/\\\0.",
    "images/",
    "a-0.png",
    "b-1.png",
    "a-1",
    "label",
    "train",
    "test",
    "0",
    "1",
    "²",
    "..",
    "é",
    "x" * 300,
]


@settings(max_examples=300)
@given(
    st.one_of(
        st.binary(max_size=60),
        st.lists(st.sampled_from(PIECES), max_size=40).map(lambda words: "".join(words).encode()),
    )
)
def test_any_label_file_gives_rows_or_the_documented_error(content):
    touch(*(f"images/{file}" for file, _ in ROWS))
    Path("any.csv").write_bytes(content)
    try:
        table = file_table(Path("any.csv"))
        assert all(row.path.is_file() for row in table.rows) and len(table.classes()) > 1
    except UserError as error:
        assert "any.csv" in str(error)
