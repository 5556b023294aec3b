from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageEnhance
from support import photo, pixels, prepared, read_json, write_digit_folder

from srouda_core.data.copies import copy_groups, sketches_of
from srouda_core.data.domains import Decoded, content_hashes
from srouda_core.data.splits import split_task

NOISE = np.random.default_rng(0).integers(0, 256, (3000, 1, 16, 16), np.uint8)


def domain(numbers, labels=None, is_users=True):
    labels = np.zeros(len(numbers), int) if labels is None else np.array(labels)
    return Decoded(NOISE[list(numbers)], (1, 16, 16), labels, np.full(len(numbers), ""), is_users=is_users)


def sides(numbers, labels=None, is_users=True):
    splits = split_task(domain(range(2900, 2920)), domain(numbers, labels, is_users), None, False)
    return [np.array(numbers)[part].tolist() for part in (splits.target_train, splits.target_test)]


@given(
    st.lists(st.integers(0, 30), min_size=2, max_size=60).filter(lambda numbers: len(set(numbers)) > 1),
    st.randoms(),
    st.booleans(),
)
def test_splits_follow_content_alone_and_keep_copies_together(numbers, random, is_users):
    train, test = sides(numbers, [random.randrange(3) for _ in numbers], is_users)
    assert train and test and sorted(train + test) == sorted(numbers) and not set(train) & set(test)
    assert is_users or len(set(test)) == max(1, len(set(numbers)) // 5)
    assert sides(random.sample(numbers, len(numbers)), None, is_users) == [train, test]


@given(st.integers(0, 1000), st.integers(40, 300), st.integers(1, 500))
def test_an_image_keeps_its_side_as_the_data_grows(start, count, more):
    before, after = sides(range(start, start + count)), sides(range(start, start + count + more))
    assert all(set(old) <= set(new) for old, new in zip(before, after, strict=True))


def test_a_fifth_is_held_out():
    assert len(sides(range(2500))[1]) == pytest.approx(500, abs=60)


@given(st.lists(st.integers(0, 12), min_size=14, max_size=40), st.integers(0, 2000))
def test_every_source_class_trains(labels, start):
    splits = split_task(domain(range(start, start + len(labels)), labels), domain(range(2900, 2920)), None, False)
    assert set(np.array(labels)[splits.source_train]) == set(labels) and len(splits.source_test)


COPIES = {
    "a.png": lambda image: image,
    "b.jpg": lambda image: image.resize((90, 70)),
    "c.webp": lambda image: ImageEnhance.Brightness(image).enhance(0.92),
    "d.jpg": lambda image: image.crop((2, 1, 119, 89)),
}


def write_copies(folder, seeds, names=COPIES):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        for name in names:
            COPIES[name](photo(seed)).save(Path(folder, f"{seed}-{name}"))


def test_near_duplicates_stay_on_one_side_in_both_domains_and_are_counted():
    write_copies("target", range(40))
    write_copies("source/x", range(20), ["b.jpg"]), write_copies("source/y", range(100, 120), ["a.png"])
    task, _ = prepared("source", "target", "out")
    originals = torch.tensor(np.stack([photo(seed).resize((224, 224)) for seed in range(120)])).permute(0, 3, 1, 2)

    def shown(split):
        flat = (images[..., ::8, ::8].flatten(1).float() for images in (pixels(task[split]), originals))
        return set(torch.cdist(*flat).argmin(1).tolist())

    assert len(task["target_test"]) == 4 * len(shown("target_test"))
    assert not shown("target_test") & (shown("target_train") | shown("source_train"))
    assert read_json("out/task.json")["duplicates"] == {"found": 140, "across": 0}


def test_the_users_split_wins_and_copies_across_it_are_counted(folders):
    write_copies("target2/train", range(20), ["a.png"]), write_copies("target2/val", range(50, 55), ["a.png"])
    write_copies("target2/test", range(17, 27), ["b.jpg"])
    write_digit_folder(Path("source2/train"), 0), write_digit_folder(Path("source2/val"), 300, count=2)
    task, notes = prepared("source2", "target2", "out")
    assert [len(images) for images in task.values()] == [
        36,
        6,
        20,
        10,
    ] and "3 test image(s) have one in training" in notes


def test_copies_are_found_among_thousands():
    images = torch.nn.functional.interpolate(torch.rand(3000, 3, 6, 6), 24, mode="bilinear")
    images = (torch.cat([images, images[:500] * 0.95 + 0.02 * torch.rand(500, 3, 24, 24)]) * 255).byte()
    groups = copy_groups(sketches_of(images), content_hashes(images.numpy()))
    assert (groups[3000:] == groups[:500]).all() and len(set(groups)) == 3000


def test_a_fixed_cameras_frames_are_not_all_one_group():
    scene = np.asarray(photo(0, (96, 96)))
    frames = np.repeat(scene[None], 200, 0)
    for frame, (x, y) in zip(frames, np.random.default_rng(0).integers(0, 84, (200, 2)), strict=True):
        frame[x : x + 12, y : y + 12] = 0
    images = torch.tensor(frames).permute(0, 3, 1, 2).contiguous()
    assert np.bincount(copy_groups(sketches_of(images), content_hashes(images.numpy()))).max() <= 50
