import os
import pickle
import shutil
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat
from support import photo, pixels, prepared, read_json, write_digit_folder

from srouda_core.data import domains, shards, splits
from srouda_core.data import folders as folder_module
from srouda_core.data import images as image_module
from srouda_core.data.domains import Decoded, content_hashes
from srouda_core.data.images import decode
from srouda_core.data.named import NAMED
from srouda_core.errors import UserError

SHAPE = (3, 32, 32)


def decoded(image, name, **options):
    image.save(name, **options)
    return decode(Path(name), SHAPE).astype(int)


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


@pytest.mark.parametrize(
    ("name", "make", "loss"),
    [
        ("a.JPG", lambda image: (image, {"quality": 95}), 2),
        ("a.jpeg", turned, 3),
        ("a.png", turned, 0),
        ("a.tiff", turned, 0),
        ("a.jpg", lambda image: (image.convert("CMYK"), {"quality": 95}), 2),
        ("a.tif", lambda image: (image.convert("CMYK"), {}), 0),
        ("a.webp", lambda image: (image, {"lossless": True}), 0),
        ("a.bmp", lambda image: (image, {}), 0),
        ("a.png", lambda image: (image.convert("RGBA"), {}), 0),
        ("a.png", lambda image: (image.quantize(256), {}), 4),
    ],
)
def test_odd_files_show_their_clean_twins_picture(name, make, loss):
    image, options = make(photo(0))
    assert np.abs(decoded(image, name, **options) - decoded(photo(0), "clean.png")).mean() <= loss


@pytest.mark.parametrize("name", ["deep.png", "deep.tif"])
def test_sixteen_bits_are_scaled(name):
    grey = photo(0).convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert (decoded(deep, name) == decoded(grey.convert("RGB"), "clean.png")).all()


def test_transparency_shows_as_white():
    assert (decoded(Image.new("RGBA", (9, 9), (0, 0, 0, 0)), "clear.png") == 255).all()


@given(st.lists(st.integers(0, 30), min_size=2, max_size=60), st.randoms())
def test_splits_follow_content_and_keep_copies_together(values, random):
    def split(values):
        images, labels = (
            np.array(values, np.uint8).reshape(-1, 1, 1, 1),
            np.array([random.randrange(3) for _ in values]),
        )
        domain = Decoded(images, (1, 1, 1), labels, None)
        test = splits.held_out(domain)
        return [images[part].ravel().tolist() for part in (splits.without(domain, domain.hashes[test]), test)]

    train, test = split(values)
    assert sorted(train + test) == sorted(values) and not set(train) & set(test)
    assert len(set(test)) == max(1, len(set(values)) // 5)
    assert split(random.sample(values, len(values))) == [train, test]


def test_a_cluttered_folder_prepares_like_its_clean_twin(folders):
    source, target = folders
    clean, _ = prepared(source, target, "clean")
    for number, path in enumerate(sorted(source.glob("*/*.png"))):
        ending = (".PNG", ".bmp", ".tiff")[number % 3]
        Image.open(path).convert(("RGB", "P", "L", "RGBA")[number % 4]).save(path.with_name(f"{99 - number}{ending}"))
        path.unlink()
    for clutter in (
        ".DS_Store",
        "one/Thumbs.db",
        "one/._x.jpg",
        "__MACOSX/one/x.png",
        ".ipynb_checkpoints/x.png",
        "README.md",
        "two/a.HEIC",
    ):
        (source / clutter).parent.mkdir(parents=True, exist_ok=True)
        (source / clutter).write_text("not an image")
    (source / "one/loop").symlink_to(source)
    odd, notes = prepared(source, target, "odd")

    assert all(odd[name].fingerprint() == clean[name].fingerprint() for name in clean)
    assert pixels(odd["source_train"]).shape[1:] == (1, 32, 32) and clean["target_train"].labels is None
    assert "1 .heic" in notes and "README.md" in notes and "Thumbs" not in notes


def test_broken_images_of_both_domains_are_named_at_once(folders):
    source, target = folders
    (source / "one/empty.png").touch()
    photo(0).save(target / "two/cut.jpg")
    os.truncate(target / "two/cut.jpg", 900)
    with pytest.raises(UserError, match=r"(?s)2 image.*empty\.png.*cut\.jpg"):
        prepared(source, target, "out")
    assert not list(Path().glob("*out*"))


def test_classes_match_by_name_across_case_form_and_order(tmp_path):
    source = write_digit_folder(tmp_path / "s", 0, ["Apple", "café", "zebra"])
    target = write_digit_folder(
        tmp_path / "t", 300, ["stranger", unicodedata.normalize("NFD", "CAFÉ"), "Zebra"], count=30
    )
    task, notes = prepared(source, target, "out")
    assert read_json(Path("out/task.json"))["classes"] == ["Apple", "café", "zebra"]
    assert task["target_test"].labels.unique().tolist() == [1, 2]
    assert "30 image(s) are in classes that the source lacks (stranger)" in notes


def test_target_subfolders_that_name_no_class_are_unlabelled(folders, tmp_path):
    task, notes = prepared(folders[0], write_digit_folder(tmp_path / "t", 300, ["cam1", "2025-03"]), "out")
    assert task["target_test"].labels is None and "unlabelled" in notes
    assert len(list(Path("out/to-label").iterdir())) == len(task["target_test"])


def test_a_folder_of_splits_is_not_taken_for_classes(folders):
    write_digit_folder(Path("both/train"), 0), write_digit_folder(Path("both/test"), 300)
    with pytest.raises(UserError, match="holds splits"):
        prepared("both", folders[1], "out")


def test_list_files_give_what_their_folders_give(folders):
    Path("image_list").mkdir()
    for folder, numbers in zip(
        folders, ({"zero": 0, "one": 1, "two": 2}, {"zero": 2, "one": 0, "two": 1}), strict=True
    ):
        next(folder.glob("one/*")).rename(folder / "one/with space.png")
        lines = [f"{path.relative_to(Path.cwd())} {numbers[path.parent.name]}" for path in folder.glob("*/*")]
        Path(f"image_list/{folder.name}.txt").write_text("\r\n".join([*lines, "", ""]), encoding="utf-8-sig")
    listed, foldered = prepared("image_list/source.txt", "image_list/target.txt", "a")[0], prepared(*folders, "b")[0]
    assert all(listed[name].fingerprint() == foldered[name].fingerprint() for name in listed)


def test_no_copy_of_a_test_image_trains_unless_transductive(folders):
    source, target = folders
    shutil.copytree(
        target / "one", source / "one", dirs_exist_ok=True, copy_function=lambda a, b: shutil.copy(a, b + ".png")
    )

    def hashes(images):
        return set(content_hashes(pixels(images).numpy()))

    for target_test in (None, str(source)):
        task, _ = prepared(
            target if target_test is None else write_digit_folder(Path("other"), 900),
            source,
            "out",
            target_test=target_test and str(target),
        )
        assert not hashes(task["target_test"]) & (hashes(task["target_train"]) | hashes(task["source_train"]))
    task, _ = prepared(source, target, "whole", "data.protocol=transductive")
    assert len(task["target_train"]) == len(task["target_test"]) == 36 and task["target_train"].labels is None


def test_batches_from_many_shards_equal_those_from_one(folders, monkeypatch):
    indices, cpu = torch.tensor([20, 3, 3, 11, 27]), torch.device("cpu")
    expected = prepared(*folders, "one")[0]["source_train"].batch(indices, cpu)
    monkeypatch.setattr(domains, "SHARD_BYTES", 4096)
    monkeypatch.setitem(shards.RESIDENT_BYTES, "cpu", 0)
    many = prepared(*folders, "many")[0]["source_train"]
    assert len(many.shards) > 5
    assert torch.equal(many.batch(indices, cpu).images, expected.images)


@pytest.mark.parametrize(
    ("module", "limit"), [(folder_module, "MAX_IMAGES"), (folder_module, "MAX_CLASSES"), (image_module, "MAX_PIXELS")]
)
def test_limits_are_refused(folders, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(UserError, match="limit of 2"):
        prepared(*folders, "out")


def test_too_little_disk_space_is_found_before_preparing(folders, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="disk space"):
        prepared(*folders, "out")


@pytest.fixture
def data_root(tmp_path, monkeypatch):
    monkeypatch.setenv("SROUDA_DATA", str(tmp_path))
    return tmp_path


def test_svhn_in_its_real_format(data_root):
    images = np.random.default_rng(0).integers(0, 256, (20, 3, 32, 32), np.uint8)
    for split in ("train", "test"):
        savemat(
            data_root / f"{split}_32x32.mat", {"X": images.transpose(2, 3, 1, 0), "y": np.arange(20)[:, None] % 10 + 1}
        )
    read, labels = NAMED["svhn"].read()[0]
    assert (read == images).all() and labels[:10].tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9, 0]


def test_cifar_and_stl_share_nine_classes_by_name(data_root, monkeypatch):
    from torchvision.datasets import STL10, cifar

    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    monkeypatch.setattr(STL10, "_check_integrity", lambda _: True)
    generator, batches, binary = np.random.default_rng(0), data_root / "cifar-10-batches-py", data_root / "stl10_binary"
    batches.mkdir(), binary.mkdir()
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta"]:
        content = {
            "data": generator.integers(0, 256, (10, 3072), np.uint8),
            "labels": list(range(10)),
            "label_names": [],
        }
        (batches / name).write_bytes(pickle.dumps(content))
    for split in ("train", "test"):
        (generator.integers(0, 20, (10, 3 * 96 * 96)) + 20 * np.arange(10)[:, None]).astype(np.uint8).tofile(
            binary / f"{split}_X.bin"
        )
        np.arange(1, 11, dtype=np.uint8).tofile(binary / f"{split}_y.bin")

    assert (NAMED["stl10"].read()[0][0] == STL10(data_root).data).all()
    task, _ = prepared("cifar10", "stl10", "out")
    classes, test = read_json(Path("out/task.json"))["classes"], task["target_test"]
    by_stl_number = dict(
        zip((pixels(test).float().mean((1, 2, 3)) // 20).int().tolist(), test.labels.tolist(), strict=True)
    )
    assert len(task["source_train"]) == 45 and "frog" not in classes
    assert [classes[by_stl_number[number]] for number in (1, 2, 6, 8)] == [
        "bird",
        "car",
        "horse",
        "ship",
    ] and 7 not in by_stl_number


def test_a_failed_download_leaves_nothing_and_says_where_files_go(data_root, monkeypatch):
    def half_download(root, **_):
        Path(root, "usps.bz2").write_text("half")
        raise OSError("connection lost")

    monkeypatch.setattr("torchvision.datasets.USPS", half_download)
    with pytest.raises(UserError, match=f"connection lost.*usps.bz2 and usps.t.bz2 under {data_root}"):
        NAMED["usps"].read()
    assert not list(data_root.iterdir())


@pytest.mark.data
@pytest.mark.parametrize("name", ["mnist", "usps"])
def test_digit_readers_agree_with_torchvision(name):
    import torchvision

    theirs = getattr(torchvision.datasets, name.upper())(os.environ["SROUDA_DATA"], train=False)
    images, labels = NAMED[name].read()[1]
    assert (images[:, 0] == np.asarray(theirs.data)).all() and (labels == np.asarray(theirs.targets)).all()


@pytest.mark.data
def test_office_splits_have_the_papers_sizes():
    task, _ = prepared("webcam", "dslr", "out", "data.size=32")
    assert task["source_test"].labels.bincount().tolist() == [4] * 31
    assert task["target_test"].labels.bincount().tolist() == [2] * 31


def test_a_domain_is_decoded_once_for_all_tasks_and_again_when_it_changes(folders, monkeypatch):
    read, (source, target) = [], folders
    monkeypatch.setattr(domains, "decode", lambda path, *rest: read.append(path) or decode(path, *rest))
    prepared(source, target, "there"), prepared(target, source, "back")
    assert len(read) == len(set(read)) == 72
    photo(0, (8, 8)).convert("L").save(next(target.glob("one/*")))
    prepared(source, target, "there")
    assert len(read) == 72 + 36 and len(list(Path("cache/domains").glob("*/*"))) == 2
