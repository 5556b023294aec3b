import copy
import csv
import io
import re
from copy import replace

import pytest

from srouda_core.evaluation.evidence import Evaluation
from srouda_core.reporting.page import verdict_of, write_report
from srouda_core.reporting.published import published
from srouda_core.reporting.results import Figure, Result
from srouda_core.reporting.tables import Table, as_csv, as_latex, as_markdown, overview, tables_of


@pytest.fixture
def evaluation(trained):
    return Evaluation.open(next(trained.glob(".srouda/stages/evaluate-*")))


def with_fallen(evaluation, count):
    worst = evaluation.tensors["worst_case"].clone()
    worst[worst.nonzero()[:count]] = False
    metrics = copy.deepcopy(evaluation.metrics)
    metrics.worst_case.accuracy = worst.float().mean().item()
    return replace(evaluation, metrics=metrics, tensors=evaluation.tensors | {"worst_case": worst})


def test_the_page_stands_alone_and_shows_its_evidence(trained):
    page = (trained / "report.html").read_text()
    assert (
        all(address.startswith("data:") for address in re.findall(r'(?:src|href)="([^"]*)', page))
        and "<script" not in page
    )
    for part in (
        "Adversarial examples",
        "accuracy-over-eps",
        "accuracy-over-training",
        "confusion",
        "Accuracy by class",
        "A huge ε",
    ):
        assert part in page


def test_the_verdict_follows_the_evidence(evaluation):
    evaluation.metrics.warnings = ["something"]
    assert verdict_of(Result("t", "r", [evaluation]))[0] == "unsure"
    evaluation.metrics.warnings = []
    assert verdict_of(Result("t", "r", [evaluation]))[0] == "good"
    assert "not robust" in verdict_of(Result("t", "r", [with_fallen(evaluation, 250)]))[1]
    evaluation.metrics.checks["gradients"].passed = False
    assert "Do not trust" in verdict_of(Result("t", "r", [evaluation]))[1]


def test_small_differences_are_called_noise(evaluation):
    reference = Result("t", "srouda", [evaluation])
    assert "p = 0.250, noise" in Result("t", "a", [with_fallen(evaluation, 3)]).against(reference)
    one_seed = Result("t", "b", [with_fallen(evaluation, 30)]).against(reference)
    assert "one seed" in one_seed and "real" not in one_seed
    reference = Result("t", "srouda", [evaluation, with_fallen(evaluation, 1)])
    assert "real" in Result("t", "b", [with_fallen(evaluation, 30), with_fallen(evaluation, 31)]).against(reference)
    assert "spread" in Result("t", "c", [evaluation, with_fallen(evaluation, 60)]).against(reference)


@pytest.mark.draws
def test_several_rows_are_plotted_over_their_time(evaluation, tmp_path):
    names = ["brief", "$middle$", "srouda"]
    results = [Result("t", name, [with_fallen(evaluation, 10 * number)]) for number, name in enumerate(names)]
    write_report(results, tmp_path / "report.html", tmp_path)
    assert all(f">{name}<" in (tmp_path / "t.robustness-over-time.svg").read_text() for name in names)
    assert "robustness-over-time" in (tmp_path / "report.html").read_text()


def test_seeds_give_a_mean_and_a_spread():
    assert str(Figure.of([0.8, 0.9, 1.0], 100)) == "90.0 ± 10.0 [82.6, 94.5]"


def test_published_figures_stand_beside_ours_at_the_papers_budget_only(evaluation):
    evaluation.metrics.setup.source, evaluation.metrics.setup.target = "mnist", "usps"
    results = [Result("t", "srouda", [evaluation])]
    assert "95.02 / 87.59" in tables_of(results)[0].rows[0]
    assert [row["published"] for row in csv.DictReader(io.StringIO(as_csv(results)))] == ["95.02", "87.59", ""]
    evaluation.metrics.eps = 0.3
    assert "95.02 / 87.59" not in tables_of(results)[0].rows[0]
    assert published("dslr", "amazon", "no-rma") == (72.04, 52.90)


def test_names_stay_text_in_markdown_and_latex():
    table = Table("a_b", "100%", ["x|y"], [["\\input{z} & <i>"]])
    assert r"\textbackslash{}input\{z\} \& $<$i$>$" in as_latex(table) and r"a\_b. 100\%" in as_latex(table)
    assert r"| x\|y |" in as_markdown(table) and r"\<i\>" in as_markdown(table)


def test_one_table_sets_methods_against_tasks(evaluation):
    seeds = {"a": [evaluation, with_fallen(evaluation, 36)], "b": [with_fallen(evaluation, 359)] * 2}
    (table,) = overview([Result(task, row, seeds[row]) for task in ("t", "u") for row in seeds])
    clean, worst = 100 * evaluation.metrics.clean, 100 * evaluation.metrics.worst_case.accuracy - 1800 / 359
    assert table.header == ["row", "t", "u"] and table.rows[1] == ["b", *[f"{clean:.1f} ± 0.0 / 0.0 ± 0.0"] * 2]
    assert table.rows[0][1] == f"{clean:.1f} ± 0.0 / {worst:.1f} ± 7.1"


def test_unequal_classes_also_get_the_mean_over_classes(evaluation):
    from sklearn.metrics import balanced_accuracy_score

    labels, answers, worst = (evaluation.tensors[key] for key in ("labels", "predictions", "worst_case"))
    expected = [
        100 * balanced_accuracy_score(labels, each) for each in (answers, labels.where(worst, (labels + 1) % 10))
    ]
    assert "{:.1f} / {:.1f}".format(*expected) in tables_of([Result("t", "srouda", [evaluation])])[0].rows[0]
