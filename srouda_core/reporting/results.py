"""Evaluations as the tables and the page read them: one result for each task and row, over its seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, stdev

import torch

from ..evaluation.evidence import Evaluation
from ..evaluation.records import RunMetrics
from ..evaluation.statistics import paired_p_value, welch_p_value, wilson

SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Figure:
    """A share over seeds. The interval is the test set's, for the mean share."""

    mean: float
    spread: float | None  # the standard deviation, from two seeds up
    ci95: list[float]

    @classmethod
    def of(cls, shares: Sequence[float], n: int) -> Figure:
        return cls(mean(shares), stdev(shares) if len(shares) > 1 else None, wilson(mean(shares) * n, n))

    def __str__(self) -> str:
        spread = "" if self.spread is None else f" ± {100 * self.spread:.1f}"
        return f"{100 * self.mean:.1f}{spread} [{100 * self.ci95[0]:.1f}, {100 * self.ci95[1]:.1f}]"


@dataclass(frozen=True)
class Result:
    task: str
    row: str
    seeds: list[Evaluation]

    @property
    def metrics(self) -> RunMetrics:
        """Of the first seed."""
        return self.seeds[0].metrics

    @property
    def labelled(self) -> bool:
        return self.metrics.clean is not None

    @property
    def figures(self) -> dict[str, Figure]:
        each = [seed.metrics.shares for seed in self.seeds]
        return {name: Figure.of([seed[name] for seed in each], self.metrics.n) for name in each[0]}

    @property
    def class_means(self) -> str:
        """Clean and worst-case accuracy as means over the classes, as VisDA is reported; empty for equal classes."""
        labels = self.seeds[0].tensors["labels"]
        if not self.labelled or len((counts := labels.unique(return_counts=True)[1]).unique()) == 1:
            return ""
        weights = 1 / labels.bincount()[labels] / len(counts)
        outcomes = ([seed.tensors["predictions"] == labels, seed.tensors["worst_case"]] for seed in self.seeds)
        means = torch.stack([torch.stack(pair).float() @ weights for pair in outcomes]).mean(0)
        return " / ".join(f"{100 * share:.1f}" for share in means)

    @property
    def seconds(self) -> float:
        return float(mean(sum(part.seconds for part in seed.record.histories.values()) for seed in self.seeds))

    @property
    def failures(self) -> list[str]:
        return list(dict.fromkeys(text for seed in self.seeds for text in seed.metrics.failures))

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for seed in self.seeds for text in seed.metrics.warnings))

    def against(self, other: Result) -> str:
        """The difference in the worst case, and whether it is noise."""
        tested = [(each.metrics.n, each.metrics.threat, each.metrics.setup.tested_on) for each in (self, other)]
        if self is other or not self.labelled or tested[0] != tested[1]:
            return ""
        ours, theirs = (
            torch.stack([seed.tensors["worst_case"] for seed in r.seeds]).float().mean(0) for r in (self, other)
        )
        gap, p = float((ours - theirs).mean()), paired_p_value(ours, theirs)
        seeds = [[seed.metrics.shares["worst case"] for seed in result.seeds] for result in (self, other)]
        if p >= SIGNIFICANCE:
            verdict = "noise"
        elif min(map(len, seeds)) < 2:
            verdict = "beyond the test images' noise; one seed cannot show training's"
        else:
            verdict = (
                "real over images and seeds" if welch_p_value(*seeds) < SIGNIFICANCE else "within the seeds' spread"
            )
        return f"{100 * gap:+.1f} ({'p < 0.001' if p < 0.001 else f'p = {p:.3f}'}, {verdict})"


def main_result(results: Sequence[Result]) -> Result:
    """The one that the others are compared with: the row named srouda, or else the last."""
    return next((result for result in results if result.row == "srouda"), results[-1])


def by_task(results: Sequence[Result]) -> list[list[Result]]:
    return [[result for result in results if result.task == task] for task in dict.fromkeys(r.task for r in results)]
