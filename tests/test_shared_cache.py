"""Runs that share SROUDA_CACHE at the same time. Threads stand for them, as file locks part threads too."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import sleep

import numpy as np
import pytest
import torch
from PIL import Image
from support import Notes, photo

from srouda_core.data import domains
from srouda_core.data.images import Decoder
from srouda_core.training import features

RUNS = 3


def slowly(function):
    def slow(*arguments):
        sleep(0.1)
        return function(*arguments)

    return slow


def overlapping(work):
    def later(run):
        sleep(0.03 * run)
        return work(run)

    with ThreadPoolExecutor(RUNS) as pool:
        return list(pool.map(later, range(RUNS)))


@pytest.mark.parametrize("same_ranges", [True, False])
def test_runs_that_decode_one_domain_at_once_each_get_all_its_pixels(monkeypatch, same_ranges):
    Path("images").mkdir()
    for number in range(6):
        photo(number, (16, 16)).save(f"images/{number}.png")
    expected = np.stack([np.asarray(Image.open(f"images/{number}.png")).transpose(2, 0, 1) for number in range(6)])
    monkeypatch.setattr(domains, "check_space", slowly(domains.check_space))

    def decode(run):
        decoder = Decoder((3, 16, 16), {} if same_ranges else {"I;16": (0, 1000 + run)})
        return domains.Domain("images", "source", Notes()).pixels(decoder, Path("cache"))

    assert all(np.array_equal(each, expected) for each in overlapping(decode))
    assert len(list(Path("cache").rglob("*.pixels"))) == 1


def test_runs_that_keep_the_same_features_at_once_leave_them_whole(monkeypatch):
    write = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda *arguments: (write(*arguments), sleep(0.1)))
    folder, rows = Path("cache/features/key"), torch.rand(2, 8)
    overlapping(lambda _run: features._keep(folder, [5, 7], rows))
    assert torch.equal(torch.stack([*features._kept([folder], {5, 7}).values()]), rows)
