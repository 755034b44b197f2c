import csv
import io

from owlbench_eval.report import AnalysisOptions, Run, build_report
from owlbench_eval.report.render.tables import render_classes_csv, render_runs_csv, render_runs_latex
from tests.evaluation.metrics.scenes import make_noisy_results


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_csv_tables_have_the_exact_report_values(report):
    runs, classes = parse_csv(render_runs_csv(report)), parse_csv(render_classes_csv(report))
    assert [(row["run"], float(row["AP"])) for row in runs] == [
        (r.name, r.metrics["AP"]) for r in report.runs
    ]
    assert [row["call"] for row in runs] == ["", "worse", "no measurable difference"]
    assert len(classes) == 3 * 5
    assert classes[6]["prompts"] == "a photo of a dog | a photo of a puppy"
    assert float(classes[6]["delta"]) == report.comparisons[0].classes[1].delta < 0
    assert (classes[4]["class"], classes[4]["AP"]) == ("unicorn", "")


def test_latex_table_has_a_row_per_run_and_stars_significant_differences(report):
    rows = [line.split(" & ") for line in render_runs_latex(report).splitlines() if " & " in line]
    assert [(row[0], len(row), "^*" in row[-1]) for row in rows] == [
        ("Run", 8, False),
        ("good", 8, False),
        ("bad", 8, True),
        ("same", 8, False),
    ]
    assert rows[1][1] == f"{report.runs[0].metrics['AP'] * 100:.1f}"


def test_names_are_escaped_in_csv_and_latex(make_labelled_dataset):
    dataset = make_labelled_dataset(["=1+1", "@SUM(A1)", 'a,"b"\nc', " -2", "café"])
    report = build_report(
        dataset, [Run(r"[1]\input{x}_50%&", make_noisy_results(dataset, 0))], AnalysisOptions(resamples=0)
    )
    assert [row["class"] for row in parse_csv(render_classes_csv(report))] == [
        "'=1+1",
        "'@SUM(A1)",
        'a,"b"\\nc',
        "' -2",
        "café",
    ]
    assert r"{[}1{]}\textbackslash{}input\{x\}\_50\%\& & " in render_runs_latex(report)
