"""Rendering of report.html, a self-contained page without external resources."""

from pathlib import Path

import jinja2

from owlbench._internal.text import format_count
from owlbench_eval.report.render import charts, formatting, layout
from owlbench_eval.report.render.pictures import build_gallery
from owlbench_eval.report.schema import ReportData

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(
    format_points=formatting.format_points,
    format_difference=formatting.format_difference,
    format_interval=formatting.format_interval,
    format_protocol_value=formatting.format_protocol_value,
    format_count=format_count,
)
_ENVIRONMENT.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}


def render_page(report: ReportData) -> str:
    examples, pictures = build_gallery(report)
    by_class = list(zip(*(run.classes for run in report.runs), strict=True))
    return _ENVIRONMENT.get_template("report.html").render(
        report=report,
        runs=report.runs,
        comparisons=report.comparisons,
        protocol=report.protocol,
        scoring=formatting.get_scoring_protocol(report.protocol),
        by_class=by_class,
        class_details=[charts.serialize_class_details(entries) for entries in by_class],
        initial_class_index=max(range(len(by_class)), key=lambda index: by_class[index][0].objects),
        dataset_name=" / ".join(Path(report.protocol.get("dataset", "")).parts[-2:]),
        examples=examples,
        pictures=pictures,
        charts=charts,
        layout=layout,
        formatting=formatting,
    )
