"""Export of a journal as a COCO data set."""

from collections.abc import Sequence
from pathlib import Path

from owlbench_eval.datasets.formats import coco
from owlbench_labelling.journal import Journal


def write_coco(journal: Journal, classes: Sequence[str], directory: Path) -> None:
    """Write `directory`/instances.json in two passes over the journal, with one record in memory."""
    images = ((record["image"], record["width"], record["height"]) for record in journal.iter_records())
    detections = (
        ((detection["class_id"], detection["box"], detection["score"]) for detection in record["detections"])
        for record in journal.iter_records()
    )
    coco.write_coco(
        directory / "instances.json", classes, images, detections, journal.listing.root.absolute()
    )
