import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from owlbench import Vocabulary
from owlbench_eval.datasets import load_dataset
from owlbench_eval.report import AnalysisOptions, Run, build_report
from owlbench_eval.report.render.page import render_page
from tests.evaluation.metrics.scenes import make_dataset, make_noisy_results, make_results

INJECTION_STRINGS = [
    "<b>x</b>",
    "</script><script>document.title=1</script>",
    '"><img src=x>',
    "{{ 7*7 }}",
    "w" * 200,
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser, tmp_path):
    """Yield a function that opens a report's page offline. Script errors and requests fail the test."""
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on(
        "request",
        lambda request: (
            request.url.startswith("data:") or request.is_navigation_request() or problems.append(request.url)
        ),
    )

    def open_report_page(report, width=1200):
        report.save(tmp_path / "out")
        page.set_viewport_size({"width": width, "height": 800})
        page.goto((tmp_path / "out" / "report.html").as_uri())
        return page

    yield open_report_page
    page.close()
    assert problems == []


def write_images(dataset, directory):
    for name in dataset.file_names:
        (directory / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (320, 320), "teal").save(directory / name)
    return replace(dataset, image_folder=directory)


def get_visible_class_names(page):
    return page.locator("#class-table tbody tr:visible th").all_text_contents()


def test_sections_are_in_order_from_verdict_to_protocol(open_page, report):
    page = open_page(report)
    sections = " ".join(section.get_attribute("id") for section in page.locator("main > *").all())
    assert sections == "verdict runs sizes differences classes curves errors confusions pictures protocol"
    assert page.locator(".verdicts span").all_text_contents() == report.verdicts
    assert page.inner_text(".notice") == "Example notice."
    assert "--images" in page.inner_text("#pictures")


def test_classes_sort_with_undefined_ones_last_and_filter_by_prompt(open_page, report):
    page = open_page(report)
    ascending = [entry.name for entry in sorted(report.runs[1].classes[:4], key=lambda entry: entry.AP)]
    page.click("#class-table button:has-text('bad')")
    assert get_visible_class_names(page) == [*ascending[::-1], "unicorn"]
    page.click("#class-table button:has-text('bad')")
    assert get_visible_class_names(page) == [*ascending, "unicorn"]
    page.fill("#filter", "PUPPY")
    assert get_visible_class_names(page) == ["dog"]


def test_selecting_a_class_draws_its_curves_and_selecting_a_run_shows_its_pane(open_page, report):
    page = open_page(report)
    page.click("#class-table a:has-text('dog')")
    points = page.locator("#class-curves polyline").nth(1).get_attribute("points")
    heights = [1 - float(point.split(",")[1]) / 100 for point in points.split()]
    assert heights == pytest.approx(report.runs[1].classes[1].curve, abs=0.002)
    assert "a photo of a puppy" in page.inner_text("#class-details")
    page.click("#confusions .tabs button:has-text('same')")
    assert page.locator("#confusions [data-tab]:visible").get_attribute("data-tab") == "same"


@pytest.mark.parametrize(("run_count", "width"), [(1, 360), (1, 1200), (10, 360), (10, 1200)])
def test_names_are_escaped_and_the_page_fits_the_viewport(
    open_page, make_labelled_dataset, tmp_path, run_count, width
):
    dataset = write_images(make_labelled_dataset(INJECTION_STRINGS), tmp_path)
    vocabulary = Vocabulary.load("photo").resolve(INJECTION_STRINGS)
    runs = [
        Run(f"{n}{INJECTION_STRINGS[n % 5]}", make_noisy_results(dataset, n), vocabulary)
        for n in range(run_count)
    ]
    page = open_page(
        build_report(
            dataset, runs, AnalysisOptions(resamples=100), {"model": INJECTION_STRINGS[2]}, INJECTION_STRINGS
        ),
        width,
    )
    assert get_visible_class_names(page) == INJECTION_STRINGS
    assert (page.locator("img, b:text-is('x')").count(), page.locator("script").count()) == (0, 2)
    assert page.locator("figure:visible").count() == 6 * min(run_count, 2)
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_boxes_in_the_stored_frame_are_drawn_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise: the stored top left corner becomes the top right one
    Image.new("RGB", (560, 280)).save(tmp_path / "a.jpg", exif=exif)
    dataset = make_dataset([(0, 0, 0, 0, 100, 50)], 1, "a")
    dataset = replace(dataset, file_names=("a.jpg",), image_folder=tmp_path, sizes=np.array([[560, 280]]))
    page = render_page(build_report(dataset, [Run("a", make_results([]))], AnalysisOptions()))
    assert 'viewBox="0 0 280.0 560.0"' in page
    assert '<rect x="230.0" y="0.0" width="50.0" height="100.0"/>' in page


def test_overlapping_caption_is_shown_only_on_hover(tmp_path):
    boxes = [(0, 0, 50, 50, 90, 90), (0, 0, 52, 52, 40, 40), (0, 0, 200, 0, 40, 40)]
    dataset = write_images(make_dataset(boxes, 1, ["cat"]), tmp_path)
    page = render_page(build_report(dataset, [Run("a", make_results([]))], AnalysisOptions(resamples=0)))
    assert re.findall('<g class="(missed.*?)"', page) == ["missed", "missed hover-caption", "missed"]


def test_corrupt_image_is_omitted(make_labelled_dataset, tmp_path):
    dataset = write_images(make_labelled_dataset(), tmp_path)
    report = build_report(dataset, [Run("a", make_noisy_results(dataset, 0))], AnalysisOptions(resamples=0))
    (tmp_path / report.examples[0].file_name).write_bytes(b"not a photo")
    assert render_page(report).count("<figure>") == 5


def test_ten_runs_stay_under_10_mb_and_embed_each_image_once(data_directory):
    dataset = load_dataset(data_directory / "coco-500")
    vocabulary = Vocabulary.load("ensemble").resolve(dataset.class_names)
    runs = (Run(str(n), make_noisy_results(dataset, n, false_per_image=60), vocabulary) for n in range(10))
    report = build_report(dataset, runs, AnalysisOptions(resamples=100))
    page = render_page(report)
    assert len(re.findall("data:image/jpeg", page)) == len({example.file_name for example in report.examples})
    assert len(page.encode()) < 10e6
