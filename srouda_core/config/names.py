"""The names that settings may use. Known without importing torch, so that a mistake is refused at once."""

import os
import re
from collections.abc import Iterable
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any, Literal

from ..errors import UserError, suggestion
from ..files import METHOD_TABLE, RUN_MARKER

COLOURED_DIGITS = tuple(f"mnistcolor{index}" for index in range(10))
# Data sets of class folders that users fetch themselves: the folders below SROUDA_DATA, as each download spells them.
FOLDER_DOMAINS = {
    **{
        f"pacs-{name.removesuffix('_painting')}": (f"pacs/{name}", f"PACS/{name}", f"PACS/kfold/{name}")
        for name in ("art_painting", "cartoon", "photo", "sketch")
    },
    **{
        f"home-{names[0].split('_')[0].lower()}": tuple(
            f"{top}/{name}" for top in ("office-home", "OfficeHomeDataset_10072016") for name in names
        )
        for names in (("Art",), ("Clipart",), ("Product",), ("Real_World", "Real World"))
    },
    "visda-synthetic": ("visda-2017/train",),
    "visda-real": ("visda-2017/validation",),
}
DOMAINS = (
    "mnist5k",
    "optdigits",
    "mnist",
    "usps",
    "svhn",
    "cifar10",
    "stl10",
    "amazon",
    "webcam",
    "dslr",
    *FOLDER_DOMAINS,
)
NAMED_PREFIX = "named:"
OWN_BACKBONES = ("convnet", "boxnet", "dtn", "lenet", "conv_bn_pool_2")
MAX_ATTACK_STEPS = 10_000
ATTACKS = ("fgsm", "cw", "apgd-short", "apgd", "square-short", "square", "autoattack")  # beside pgdN
FIGURES = ("clean", "worst case", "certified", "h-score")  # that can be required, beside the attacks

Norm = Literal["linf", "l2"]
USUAL_EPS: dict[str, float] = {"linf": 8 / 255, "l2": 0.5}
LARGEST_L2 = 2000


def named_domain(domain: str) -> str | None:
    """The public data set that this spelling means, if any."""
    name = domain.removeprefix(NAMED_PREFIX)
    return name if name in DOMAINS + COLOURED_DIGITS else None


def check_domain(domain: str, key: str) -> str:
    exists = bool(domain) and os.path.exists(os.path.expanduser(domain))  # noqa: PTH110, PTH111 (never raises)
    if not named_domain(domain) and not exists:
        raise UserError(
            f"{key}: '{domain}' is neither a known domain nor a path that exists. {suggestion(domain, DOMAINS)}"
        )
    if named_domain(domain) == domain and exists and not Path(domain, RUN_MARKER).exists():
        raise UserError(
            f"{key}: '{domain}' is both yours and a public data set. "
            f"Write ./{domain} for yours, or {NAMED_PREFIX}{domain} for the data set."
        )
    return domain


@cache
def method_names(table: str) -> list[str]:
    """The keys of a table in methods/table.py, which imports nothing until a method is asked for."""
    from runpy import run_path

    return list(run_path(str(METHOD_TABLE))[table])


def check_attack(name: str) -> str:
    pgd = re.fullmatch(r"pgd([1-9][0-9]{0,99})", name)
    if pgd and int(pgd[1]) > MAX_ATTACK_STEPS:
        raise UserError(f"'{name}' takes more than the limit of {MAX_ATTACK_STEPS:,} steps. Ask for fewer.")
    if not pgd and name not in ATTACKS:
        raise UserError(f"'{name}' is not an attack. {suggestion(name, ['pgd10', 'pgd20', *ATTACKS])}")
    return name


def parse_floors(texts: Iterable[str]) -> dict[str, float]:
    """From the likes of clean=0.9 and pgd20=85%."""
    floors: dict[str, float] = {}
    spellings = {re.sub("[ -]", "", name): name for name in (*FIGURES, *ATTACKS)}
    for text in texts:
        word, _, value = (part.strip().lower() for part in text.replace(">=", "=").partition("="))
        name = spellings.get(re.sub("[ _-]", "", word), word)
        if name not in spellings.values() and not re.fullmatch(r"pgd\d+", name):
            raise UserError(f"--require: '{word}' is no figure. {suggestion(word, [*FIGURES, 'pgd20', *ATTACKS])}")
        is_number = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%?", value)
        floor = float(value.rstrip("%")) / (100 if value.endswith("%") else 1) if is_number else 2
        if floor > 1:
            raise UserError(f"--require {text}: write a share or a percentage, such as {word}=0.9 or {word}=90%.")
        floors[name if name in FIGURES else check_attack(name)] = max(floor, floors.get(name, 0))
    return floors


def parse_norm(name: Any) -> Norm:
    spellings: dict[str, Norm] = {"linf": "linf", "inf": "linf", "l∞": "linf", "l2": "l2", "2": "l2"}
    if (norm := spellings.get(str(name).lower().replace("_", ""))) is None:
        raise UserError(f"'{name}' is not a norm. Choose from: linf, l2.")
    return norm


def parse_eps(value: Any, norm: Norm = "linf") -> float:
    """A budget in pixel values of [0, 1], from a number or a fraction such as 8/255."""
    numerator, _, denominator = str(value).partition("/")
    try:
        eps = float(numerator) / float(denominator or 1)
    except ValueError, ZeroDivisionError:
        raise UserError(
            f"'{value}' is not a number. Write a fraction such as 8/255, or a decimal such as 0.03."
        ) from None
    if not 0 <= eps <= 1 and not (norm == "l2" and 0 <= eps <= LARGEST_L2):
        hint = f"for {eps:g} grey levels write {eps:g}/255" if 1 < eps <= 255 else "write, for example, 8/255"
        raise UserError(f"{value} is outside [0, 1], the range of a pixel; {hint}.")
    return eps


def show_eps(eps: float) -> str:
    levels = Fraction(eps * 255).limit_denominator(2)
    is_decimal = abs(eps * 10 - round(eps * 10)) < 1e-9
    return f"{float(levels):g}/255" if abs(levels - eps * 255) < 1e-6 and not is_decimal else f"{eps:.4g}"
