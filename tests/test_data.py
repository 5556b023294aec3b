import hashlib
import os
import pickle
import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from support import photo, pixels, prepared, read_json, write_digit_folder

from srouda_core.data import domains, named, shards
from srouda_core.data import images as image_module
from srouda_core.data import table as table_module
from srouda_core.data.domains import content_hashes
from srouda_core.data.images import Decoder
from srouda_core.data.named import NAMED
from srouda_core.errors import UserError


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
        "two/a.CR2",
    ):
        (source / clutter).parent.mkdir(parents=True, exist_ok=True)
        (source / clutter).write_text("not an image")
    (source / "one/loop").symlink_to(source)
    odd, notes = prepared(source, target, "odd")

    assert all(odd[name].fingerprint() == clean[name].fingerprint() for name in clean)
    assert pixels(odd["source_train"]).shape[1:] == (1, 32, 32) and clean["target_train"].labels is None
    assert "1 .cr2" in notes and "README.md" in notes and "Thumbs" not in notes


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
    assert task["target_test"].labels.unique().tolist() == [-2, 1, 2]
    assert "30 image(s) are in classes that the source lacks (stranger)" in notes


def test_target_subfolders_that_name_no_class_are_unlabelled(folders, tmp_path):
    task, notes = prepared(folders[0], write_digit_folder(tmp_path / "t", 300, ["cam1", "2025-03"]), "out")
    assert task["target_test"].labels is None and "unlabelled" in notes
    assert len(list(Path("out/to-label").glob("*.png"))) == len(task["target_test"])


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
    indices, cpu = torch.tensor([20, 3, 3, 11, 22]), torch.device("cpu")
    expected = prepared(*folders, "one")[0]["source_train"].batch(indices, cpu)
    monkeypatch.setattr(domains, "SHARD_BYTES", 4096)
    monkeypatch.setattr(shards, "RESIDENT_BYTES", 0)
    many = prepared(*folders, "many")[0]["source_train"]
    assert len(many.shards) > 5
    assert torch.equal(many.batch(indices, cpu).images, expected.images)


@pytest.mark.parametrize(
    ("module", "limit"), [(table_module, "MAX_IMAGES"), (table_module, "MAX_CLASSES"), (image_module, "MAX_PIXELS")]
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
    assert not list(data_root.glob("[!.]*"))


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
    monkeypatch.setattr(Decoder, "__call__", lambda self, path: read.append(path) or self._read(path))
    prepared(source, target, "there"), prepared(target, source, "back")
    assert len(read) == len(set(read)) == 72
    photo(0, (8, 8)).convert("L").save(next(target.glob("one/*")))
    prepared(source, target, "there")
    assert len(read) == 72 + 36 and len(list(Path("cache/domains").glob("*/*"))) == 2


@pytest.fixture
def office_server(data_root, monkeypatch):
    """Serves an archive of a three-image Office-31 on this machine, and counts the requests."""
    write_digit_folder(Path("served/dslr/images"), 0, count=1)
    for file in Path("served").rglob("*.png"):
        Image.open(file).save(file.with_suffix(".jpg"))
    archive, requests = Path(shutil.make_archive("office", "gztar", "served")).read_bytes(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200), self.end_headers()
            self.wfile.write(archive[:-20] if self.path == "/cut" else archive)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(named, "OFFICE_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(named, "OFFICE_SHA1", hashlib.sha1(archive).hexdigest())
        monkeypatch.setitem(named.OFFICE_SIZES, "dslr", 3)
        yield requests
        server.shutdown()


def test_office_is_downloaded_once_by_several_at_a_time(office_server):
    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(named.office_folder, ["dslr"] * 3))
    assert len(office_server) == 1 and len(list(folder.glob("*/*.jpg"))) == 3


def test_a_download_with_another_checksum_is_not_kept(office_server, data_root, monkeypatch):
    monkeypatch.setattr(named, "OFFICE_URL", named.OFFICE_URL + "cut")
    with pytest.raises(UserError, match=r"checksum.*office31/dslr/images"):
        named.office_folder("dslr")
    assert not list(data_root.glob("*office31*"))


@pytest.mark.parametrize(
    ("names", "places"),
    [
        (("pacs-art", "pacs-sketch"), ("PACS/kfold/art_painting", "pacs/sketch")),
        (("home-clipart", "home-real"), ("office-home/Clipart", "OfficeHomeDataset_10072016/Real World")),
        (("visda-synthetic", "visda-real"), ("visda-2017/train", "visda-2017/validation")),
    ],
)
def test_benchmarks_of_class_folders_go_by_name(monkeypatch, names, places):
    monkeypatch.setenv("SROUDA_DATA", "sets")
    with pytest.raises(UserError, match="not downloaded for you"):
        prepared(*names, "out")
    for place, start in zip(places, (0, 300), strict=True):
        write_digit_folder(Path("sets", place), start)
        Path("sets", place, "image_list.txt").touch()
    by_name, by_path = prepared(*names, "out")[0], prepared(*(f"sets/{place}" for place in places), "other")[0]
    assert all(by_name[split].fingerprint() == by_path[split].fingerprint() for split in by_name)
