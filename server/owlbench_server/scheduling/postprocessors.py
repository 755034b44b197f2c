"""The last stage of the pipeline: conversion of a batch of regions to `Regions` or to `Detections`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from owlbench.detections import Detections
from owlbench.encoder import EncoderInfo
from owlbench.options import TileGrid
from owlbench.regions import Regions
from owlbench.request import DetectionRequest
from owlbench_server.postprocessing.queries import Queries
from owlbench_server.postprocessing.region_batch import RegionBatch
from owlbench_server.second_stage.decode import decode_request


class Postprocessor(Protocol):
    """Converts regions to one result per image. Images with equal postprocessors are processed together."""

    @property
    def tiles(self) -> TileGrid: ...

    @property
    def needs_crop_source(self) -> bool: ...

    def process_regions(
        self, regions: RegionBatch, crop_sources: Sequence[Tensor], timings: Sequence[dict[str, float]]
    ) -> Sequence[object]: ...


@dataclass(frozen=True)
class EmbedPostprocessor:
    tiles: TileGrid
    needs_crop_source = False

    def process_regions(self, regions: RegionBatch, *_: object) -> list[Regions]:
        return regions.to_regions()


@dataclass(frozen=True)
class DetectPostprocessor:
    queries: Queries
    request: DetectionRequest
    info: EncoderInfo

    @property
    def tiles(self) -> TileGrid:
        return self.request.options.tiles

    @property
    def needs_crop_source(self) -> bool:
        return self.request.vocabulary.second_stage is not None

    def process_regions(
        self, regions: RegionBatch, crop_sources: Sequence[Tensor], timings: Sequence[dict[str, float]]
    ) -> list[Detections]:
        batch = decode_request(regions, self.queries, self.request, crop_sources, self.info.precision)
        images = zip(batch.split_by_image(self.request, self.info.revision), timings, strict=True)
        return [replace(detections, timings=image_timings) for detections, image_timings in images]
