"""From a raster to the engine's points: measure, count, fit the features, partition."""

import logging
import math
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

from distseg.core.chunk import Chunk
from distseg.core.errors import InputError, format_option, is_disk_full
from distseg.core.nodata import format_sentinel_notes
from distseg.core.options import ClusteringOptions, Options
from distseg.core.raster import Raster
from distseg.core.windows import Halo, add_halos
from distseg.engine.dataset import PartitionedPoints, build_partition, create_backend, restore_partition
from distseg.engine.partitions import PartitionSize, SpilledPartition
from distseg.features.encoder import FeatureEncoder
from distseg.features.fitting import fit_features
from distseg.features.pipeline import FeaturePipeline
from distseg.kernels.blocks import WeightedPoints
from distseg.kernels.metric import DistanceMetric
from distseg.kernels.quantization import Quantizer
from distseg.kernels.value_histogram import count_possible_values
from distseg.models.schema import convert_to_document, parse_transforms
from distseg.pipeline.checkpoint import CheckpointStore
from distseg.pipeline.devices import validate_device
from distseg.pipeline.inputs import adapt_to_band_count
from distseg.runtime.executor import Executor, PersistResult, create_task_inputs
from distseg.runtime.planning import FitPlan, MemoryRequirements, plan_fit
from distseg.scan.band_statistics import (
    SourceEncoding,
    compute_band_statistics,
    determine_encoding,
    validate_pixel_count,
)
from distseg.scan.chunk_tasks import ChunkFunction, describe_storage
from distseg.scan.context import RunContext
from distseg.scan.point_sources import FilteredPointSource, HistogramPointSource, PointSource, RasterPointSource
from distseg.scan.saturation import PeakRecorder, Saturation, can_saturate, find_saturation

logger = logging.getLogger("distseg")

# Points in memory are checkpointed if preparing them took longer than writing them would at this rate, which is about
# a fifth of a disk's. That duration is clamped to the two bounds.
CHECKPOINT_BYTES_PER_SECOND = 200e6
MIN_CHECKPOINT_SECONDS = 1
MAX_CHECKPOINT_SECONDS = 30


class PreparedPoints:
    """The points of one fit, held by an executor, with the encoder that made them."""

    encoder: FeatureEncoder
    notes: tuple[str, ...]
    dataset: PartitionedPoints
    valid_pixel_count: int
    sampled_pixel_count: int  # The pixels that took part before any outlier was excluded.
    saturation: Saturation | None = None  # The saturated pixels that take no part.

    def __init__(
        self,
        raster: Raster,
        options: Options,
        context: RunContext,
        checkpoint: CheckpointStore,
        encoding: SourceEncoding,
        plan: FitPlan,
        executor: Executor,
        spill_directories: ExitStack,
    ) -> None:
        self.raster = raster
        self.source_quantizer = encoding.quantizer
        self.valid_pixel_count = encoding.valid_pixel_count
        self.progress_callback = context.options.progress_callback
        self._sentinel_values = encoding.sentinel_values
        self._options = options
        self._context = context
        self._checkpoint = checkpoint
        self._plan = plan
        self._backend = create_backend(options.execution.device)
        self._unfitted_pipeline = FeaturePipeline.from_options(options.features, raster)
        self._executor = executor
        self._spill_directories = spill_directories
        self._spill_directory: Path | None = None
        self._all_pixels = RasterPointSource(raster, plan.scan, executor, self.progress_callback)
        self._fitted_pixels = replace(
            self._all_pixels,
            halo=raster.compute_halo(self._unfitted_pipeline.radius),
            sample_fraction=_get_sample_fraction(options.clustering, encoding.valid_pixel_count),
            seed=options.clustering.seed,
        )
        self._fitted_points: PointSource = self._fitted_pixels
        self.neighbourhood_source = replace(self._all_pixels, halo=_compute_halo(raster, options))

    @property
    def metric(self) -> DistanceMetric:
        return self.encoder.create_metric(self._options.clustering.is_absolute)

    @property
    def initial_exclusions(self) -> tuple[ChunkFunction[Chunk], ...]:
        """The exclusions that precede the first sweep. `get_source` applies them."""
        return (self.saturation.exclude_pixels,) if self.saturation else ()

    def get_source(self, exclusions: Iterable[ChunkFunction[Chunk]], fraction: float | None = None) -> PointSource:
        """Return the fitted points, or a seeded `fraction` of them, without those that `exclusions` invalidate."""
        source = self._fitted_points
        if fraction is not None:
            source = replace(self._fitted_pixels, sample_fraction=self._fitted_pixels.sample_fraction * fraction)
        return reduce(FilteredPointSource, (*self.initial_exclusions, *exclusions), source)

    def read_points(self) -> None:
        """Fit the features and build the partitions."""
        is_counted = self._plan.is_counted
        is_sampled = self._fitted_pixels.sample_fraction < 1
        if self._plan.is_spilled:
            self._get_spill_directory()  # A directory that the workers cannot write to fails before any pass.
        if is_counted:
            self._fitted_points = HistogramPointSource(self._fitted_pixels, self.source_quantizer, self._plan)
        all_points = self._fitted_points if is_counted and not is_sampled else self._all_pixels
        self._fit_features(all_points)
        if self._options.clustering.outliers == "exclude" and can_saturate(self.raster):
            self._build_without_saturation(all_points)
        else:
            self._set_partitions(self._build_partitions(self._fitted_points))
        if not needs_class_means(self._unfitted_pipeline, self._options.clustering):
            self.release_histogram()
        self._validate_pixel_count()
        self.notes = format_sentinel_notes(self.raster, self._find_sentinel_values()) + self.notes

    def exclude_points(self, exclusions: Iterable[ChunkFunction[Chunk]]) -> None:
        """Build the partitions again, without the points that `exclusions` invalidate."""
        self.release_points()  # The memory plan allows only one set of partitions.
        self._spill_directories.close()
        self._spill_directory = None
        self._set_partitions(self._build_partitions(self.get_source(exclusions)))

    def release_points(self) -> None:
        self.dataset = replace(self.dataset, partitions=[])

    def release_histogram(self) -> None:
        self._fitted_points = self._fitted_pixels

    def restore_points(self, entry: dict[str, Any]) -> bool:
        """Use the partitions of a checkpoint entry, and return whether they are intact and suit the memory plan."""
        plan = self._plan
        if entry["is_counted"] != plan.is_counted or entry["partition_point_count"] > 2 * plan.partition_point_count:
            return False
        files = create_task_inputs(SpilledPartition(*fields) for fields in entry["partitions"])
        handles, sizes = self._executor.persist_results(
            partial(restore_partition, self._backend, not plan.is_spilled), files
        )
        if not all(sizes):
            return False
        pipeline = replace(self._unfitted_pipeline, transforms=parse_transforms(entry["transforms"]))
        self.encoder = FeatureEncoder(pipeline, Quantizer(**entry["quantizer"]), self.raster.shape)
        self.notes = tuple(entry["notes"])
        self.saturation = entry["saturation"] and Saturation(*entry["saturation"])
        self._set_partitions((handles, sizes))
        self._validate_pixel_count()
        return True

    def save_points(self, preparation_seconds: float) -> None:
        """Checkpoint the partitions if they are on disk anyway, or were slow to prepare."""
        byte_count = self.dataset.size.nbytes
        if not self._plan.is_spilled:
            write_seconds = max(MIN_CHECKPOINT_SECONDS, byte_count / CHECKPOINT_BYTES_PER_SECOND)
            if preparation_seconds <= min(MAX_CHECKPOINT_SECONDS, write_seconds):
                return
            if shutil.disk_usage(self._get_spill_directory()).free <= 2 * byte_count:
                return
        try:
            files = self.dataset.save_partitions(self._get_spill_directory())
        except OSError as error:
            if not is_disk_full(error):
                raise
            self._checkpoint.remove_points()  # A quota was reached, but the run itself needs no disk for the points.
            return
        entry = {
            "source_quantizer": vars(self.source_quantizer),
            "valid_pixel_count": self.valid_pixel_count,
            "transforms": convert_to_document(self.encoder.pipeline.transforms),
            "quantizer": vars(self.encoder.quantizer),
            "notes": self.notes,
            "saturation": self.saturation,
            "partitions": files,
            "is_counted": self._plan.is_counted,
            "partition_point_count": self._plan.partition_point_count,
        }
        self._checkpoint.save_entry("points", self._checkpoint.source_key, entry)

    def _fit_features(self, all_points: PointSource) -> None:
        exclusions = self.initial_exclusions
        sources = (
            reduce(FilteredPointSource, exclusions, pixels) for pixels in (all_points, self.neighbourhood_source)
        )
        self.encoder, self.notes = fit_features(self._unfitted_pipeline, self.raster, self.source_quantizer, *sources)

    def _build_without_saturation(self, all_points: PointSource) -> None:
        """Build the partitions, and if that pass reveals saturated pixels, fit the features and build again."""
        source = PeakRecorder(self._fitted_points)
        self._set_partitions(self._build_partitions(source))
        self.saturation = find_saturation(source.peak_rows, self._fitted_points, self.dataset.size.pixel_count)
        if self.saturation:
            self.release_points()
            self._fit_features(all_points)
            self.exclude_points(())

    def _build_partitions(self, source: PointSource) -> PersistResult[Any]:
        spill_directory = self._get_spill_directory() if self._plan.is_spilled else None
        clustering = self._options.clustering
        order = self._backend.tuning.select_point_order(clustering.last_k, clustering.is_lloyd, self._plan.is_spilled)
        point_count = self._plan.partition_point_count
        build = partial(build_partition, self._backend, self.metric, point_count, spill_directory, order=order)
        return source.persist_batches("reading", partial(_encode_chunk, self.encoder), build)

    def _set_partitions(self, partitions: PersistResult[Any]) -> None:
        handles, sizes = partitions
        self.dataset = PartitionedPoints(
            self._executor,
            [handle for handle, size in zip(handles, sizes, strict=True) if size.point_count],
            PartitionSize(*map(sum, zip(*sizes, strict=True))),
            self.metric,
            self.encoder.quantizer.max_value,
            self._plan.available_bytes,
            self._backend,
            self._backend.tuning,
        )

    def _validate_pixel_count(self) -> None:
        saturated_count = self.saturation.pixel_count if self.saturation else 0
        self.sampled_pixel_count = self.dataset.size.pixel_count + saturated_count
        if self._fitted_pixels.sample_fraction == 1:
            self.valid_pixel_count = self.sampled_pixel_count
            validate_pixel_count(self.raster, self.valid_pixel_count)
        elif not self.sampled_pixel_count:
            option = format_option("sample", self._options.clustering.sample)
            raise InputError(f"{option} selected no pixel of {self.raster.name}; increase it.")

    def _find_sentinel_values(self) -> frozenset[float]:
        """Return the raster's sentinel values that occur in it. Only unexplained invalid pixels take a further pass."""
        if self._sentinel_values is not None:
            return self._sentinel_values
        raster = self.raster
        is_noted = len(format_sentinel_notes(raster, raster.sentinel_values)) < len(raster.sentinel_values)
        if is_noted or not raster.sentinel_values or self.valid_pixel_count == raster.pixel_count:
            return frozenset()
        return compute_band_statistics(raster, self._all_pixels).sentinel_values

    def _get_spill_directory(self) -> Path:
        if self._spill_directory is None:
            directory = self._spill_directories.enter_context(self._checkpoint.create_spill_directory())
            self._context.session.check_writable(directory, f"the work directory {directory.parent}")
            self._spill_directory = directory
        return self._spill_directory


@contextmanager
def prepare_points(
    raster: Raster, options: Options, context: RunContext, checkpoint: CheckpointStore
) -> Iterator[PreparedPoints]:
    """Yield the points of `raster`. The workers hold them until the block ends."""
    validate_device(options.execution.device, context.session)
    start_time = time.monotonic()
    if entry := checkpoint.load_entry("points", checkpoint.source_key):
        encoding = SourceEncoding(Quantizer(**entry["source_quantizer"]), entry["valid_pixel_count"])
    else:
        encoding = determine_encoding(raster, context, needs_exact_count=bool(options.clustering.sample))
    plan = plan_raster_fit(raster, options, context, encoding.valid_pixel_count)
    _warn_if_not_counted(raster, options, encoding, plan)
    with ExitStack() as spill_directories, context.session.open_executor(plan.scan.thread_count) as executor:
        points = PreparedPoints(raster, options, context, checkpoint, encoding, plan, executor, spill_directories)
        if entry and points.restore_points(entry):
            checkpoint.report_resumption("the points are prepared")
        else:
            points.read_points()
            if checkpoint.source_key:
                points.save_points(time.monotonic() - start_time)
        yield points
        points.release_points()  # Labelling needs the memory, and the caller may still hold `points`.
        points.release_histogram()


def plan_raster_fit(
    raster: Raster, options: Options, context: RunContext, valid_pixel_count: int | None = None
) -> FitPlan:
    """Plan the memory of a fit. Without `valid_pixel_count`, every pixel is assumed to be valid."""
    options = adapt_to_band_count(raster, options)
    pipeline = FeaturePipeline.from_options(options.features, raster)
    pipeline.validate_input(raster.name)
    valid_pixel_count = valid_pixel_count or raster.pixel_count
    sample_fraction = _get_sample_fraction(options.clustering, valid_pixel_count)
    quantizer = Quantizer.from_integer_dtype(raster.dtype, raster.scale)
    value_bytes = quantizer.dtype.itemsize if quantizer and not pipeline.is_derived else 4
    requirements = MemoryRequirements(
        point_count=math.ceil(sample_fraction * valid_pixel_count),
        sample_fraction=sample_fraction,
        point_bytes=pipeline.feature_count * value_bytes,
        histogram_bin_count=_count_histogram_bins(raster, options, quantizer),
        is_revisited=needs_class_means(pipeline, options.clustering),
    )
    layout = describe_storage(raster, _compute_halo(raster, options))
    return plan_fit(layout, requirements, context.session.resources, options.execution.chunks)


def needs_class_means(pipeline: FeaturePipeline, options: ClusteringOptions) -> bool:
    """Return whether the centres can differ from their classes' means in the source's units."""
    return pipeline.changes_stored_values or not options.is_lloyd


def _compute_halo(raster: Raster, options: Options) -> Halo:
    """Return the widest halo of the fit's passes."""
    halo = raster.compute_halo(FeaturePipeline.from_options(options.features, raster).radius)
    return add_halos(halo, raster.compute_halo(1)) if options.pairs_neighbours else halo


def _count_histogram_bins(raster: Raster, options: Options, quantizer: Quantizer | None) -> int | None:
    if not (quantizer and FeaturePipeline.from_options(options.features, raster).is_pointwise):
        return None
    return count_possible_values(len(raster.bands), quantizer.dtype)


def _warn_if_not_counted(raster: Raster, options: Options, encoding: SourceEncoding, plan: FitPlan) -> None:
    bin_count = _count_histogram_bins(raster, options, encoding.quantizer)
    point_count = min(encoding.valid_pixel_count, options.clustering.sample or math.inf)
    if bin_count and not plan.is_counted and point_count > bin_count:
        logger.warning(
            "There is too little memory to count colours; with more, or fewer threads, this runs far faster."
        )


def _get_sample_fraction(options: ClusteringOptions, valid_pixel_count: int) -> float:
    return min(1.0, options.sample / valid_pixel_count) if options.sample else 1.0


def _encode_chunk(encoder: FeatureEncoder, chunk: Chunk) -> WeightedPoints:
    return encoder(chunk), chunk.weights
