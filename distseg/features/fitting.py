"""Fits the feature transforms to all valid pixels of a raster, in as few passes as they allow."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from threadpoolctl import threadpool_limits

from distseg.core.chunk import Chunk
from distseg.core.errors import InputError, format_option
from distseg.core.raster import Raster
from distseg.core.windows import Halo, split_into_strips
from distseg.features.base import FeatureTransform, FloatArray, Moments
from distseg.features.encoder import FeatureEncoder
from distseg.features.kernels import RUN_LENGTH, count_band_values, sum_narrow_products
from distseg.features.pipeline import FeaturePipeline
from distseg.kernels.covariance import CrossProducts, compute_cross_products
from distseg.kernels.multiprecision import shift_to_limbs
from distseg.kernels.quantiles import HistogramBins, find_order_statistics
from distseg.kernels.quantization import Quantizer, find_extremes
from distseg.kernels.statistics import ClassSums, compute_class_sums
from distseg.scan.band_statistics import validate_pixel_count
from distseg.scan.neighbours import iterate_pair_indices
from distseg.scan.point_sources import PointSource

MAX_BINS_PER_BAND = 2**16
MAX_BINS_PER_CHUNK = 2**19
MIN_BLAS_BAND_COUNT = 16  # With fewer bands, converting to floats for a matrix product costs more than it saves.

type ValueRange = tuple[FloatArray, FloatArray]


class FittedFeatures(NamedTuple):
    encoder: FeatureEncoder
    notes: tuple[str, ...]


def fit_features(
    pipeline: FeaturePipeline,
    raster: Raster,
    source_quantizer: Quantizer,
    source: PointSource,
    neighbourhood_source: PointSource,
) -> FittedFeatures:
    """Fit each transform of `pipeline` to the output of the preceding ones.

    `neighbourhood_source` has the pixels of `source` in the raster's own chunks, with a halo of their neighbours.
    """
    statistics = _SourceStatistics(pipeline, raster, source_quantizer, source, neighbourhood_source)
    for transform in pipeline.transforms:
        statistics.append_transform(transform.fit_parameters(statistics))
    return FittedFeatures(statistics.create_encoder(), tuple(statistics.notes))


class _SourceStatistics:
    """The `FitStatistics` of a point source."""

    def __init__(
        self,
        pipeline: FeaturePipeline,
        raster: Raster,
        source_quantizer: Quantizer,
        source: PointSource,
        neighbourhood_source: PointSource,
    ) -> None:
        self.raster = raster
        self.notes: list[str] = []
        self._quantizer = source_quantizer
        self._source = source
        self._neighbourhood_source = neighbourhood_source
        self._needs_covariance = any(transform.needs_covariance for transform in pipeline.transforms)
        self._pipeline = replace(pipeline, transforms=())
        self._range: ValueRange | None = None
        self._moments: Moments | None = None

    @property
    def has_band_weights(self) -> bool:
        return self._pipeline.keeps_band_weights

    def append_transform(self, transform: FeatureTransform) -> None:
        self._pipeline = replace(self._pipeline, transforms=(*self._pipeline.transforms, transform))
        if self._moments and transform.is_pointwise:
            self._moments = transform.transform_moments(self._moments)

    def create_encoder(self) -> FeatureEncoder:
        return self._create_encoder(self._pipeline)

    def _create_encoder(self, pipeline: FeaturePipeline) -> FeatureEncoder:
        return FeatureEncoder.from_pipeline(pipeline, self._quantizer, self.measure_range, self.raster.shape)

    def measure_range(self) -> ValueRange:
        if self._range is None:
            return self._store_range(self._source.reduce_chunks("measuring", _find_range, _merge_ranges))
        return self._range

    def measure_tails(self, percent: float) -> FloatArray:
        band_count = len(self.raster.bands)
        max_value = self._quantizer.max_value
        bin_count = min(max_value + 1, MAX_BINS_PER_BAND, MAX_BINS_PER_CHUNK // band_count)
        histograms: dict[bytes, NDArray[np.int64]] = {}

        def count_values(bins: HistogramBins) -> NDArray[np.int64]:
            key = bins.start.tobytes() + bins.shift.tobytes()
            if key not in histograms:
                count_chunk = partial(_count_tail_values, self._quantizer, bins)
                histograms[key] = self._source.reduce_chunks("clipping", count_chunk, operator.add)
            return np.broadcast_to(histograms[key], (2, band_count, bin_count + 2))[..., :-1]

        # The search begins with the bins of the whole range, whose counts also give the pixel count.
        start = np.zeros((2, band_count), np.int64)
        whole_range = HistogramBins(start, start + (max_value // bin_count).bit_length(), bin_count)
        pixel_count = int(count_values(whole_range)[0, 0].sum())
        validate_pixel_count(self.raster, pixel_count)
        tail_count = int(pixel_count * percent / 100)
        ranks = np.repeat([[tail_count], [pixel_count - 1 - tail_count]], band_count, axis=1)
        stored_limits = find_order_statistics(count_values, ranks, max_value, bin_count)
        return np.sort(self._quantizer.decode_points(stored_limits), axis=0)

    def measure_moments(self) -> Moments:
        if self._moments is None:
            self._moments = self._compute_moments()
        return self._moments

    def measure_noise(self) -> FloatArray:
        encoder = self._create_pointwise_encoder()
        step_lengths = encoder.quantizer.step * encoder.pipeline.get_units(False).scale
        sum_chunk = partial(_compute_difference_products, encoder, self.raster.compute_halo(1))
        with threadpool_limits(1, "blas"):
            products = self._neighbourhood_source.reduce_chunks("measuring", sum_chunk, CrossProducts.merge_products)
        if not products.limbs.any():
            raise InputError(
                f"{self.raster.name} has no two valid pixels that are neighbours, from which {format_option('mnf')} "
                f"estimates the noise; use {format_option('pca')} instead."
            )
        return products.compute_statistics(len(step_lengths))[1] * np.outer(step_lengths, step_lengths) / 2

    def _create_pointwise_encoder(self) -> FeatureEncoder:
        transforms = tuple(transform for transform in self._pipeline.transforms if transform.is_pointwise)
        return self._create_encoder(replace(self._pipeline, transforms=transforms))

    def _compute_moments(self) -> Moments:
        encoder = self._create_pointwise_encoder()
        quantizer = encoder.quantizer
        units = encoder.pipeline.get_units(False)
        step_lengths = quantizer.step * units.scale
        if not self._needs_covariance:
            sums = self._reduce_with_range(partial(_compute_sums, encoder), ClassSums.merge_sums)
            mean = sums.compute_means(quantizer)[0]
            return Moments(mean * units.scale + units.offset, sums.compute_variances()[0] * step_lengths**2, None)
        # BLAS would otherwise use every core in each thread.
        with threadpool_limits(1, "blas"):
            products = self._reduce_with_range(partial(_compute_products, encoder), CrossProducts.merge_products)
        stored_mean, covariance = products.compute_statistics(len(step_lengths))
        covariance *= np.outer(step_lengths, step_lengths)
        mean = quantizer.decode_points(stored_mean)
        return Moments(mean * units.scale + units.offset, covariance.diagonal(), covariance)

    def _reduce_with_range[T](self, map_function: Callable[[Chunk], T], merge: Callable[[T, T], T]) -> T:
        """Reduce the chunks, and find their range in the same pass, which costs far less than another."""
        map_chunk = partial(_map_with_range, map_function)
        result: T
        result, value_range = self._source.reduce_chunks("measuring", map_chunk, partial(_merge_with_ranges, merge))
        self._store_range(value_range)
        return result

    def _store_range(self, value_range: ValueRange) -> ValueRange:
        has_valid_pixel = np.isfinite(value_range[0]).all()
        validate_pixel_count(self.raster, int(has_valid_pixel))
        self._range = value_range
        return value_range


def _find_range(chunk: Chunk) -> ValueRange:
    points = chunk.extract_points()
    band_count = points.shape[1]
    if run_count := len(points) // RUN_LENGTH:
        # NumPy vectorises a reduction over rows only if they are long.
        runs = points[: run_count * RUN_LENGTH].reshape(run_count, -1)
        extremes = np.reshape([runs.min(axis=0), runs.max(axis=0)], (-1, band_count))
        points = np.concatenate([extremes, points[run_count * RUN_LENGTH :]])
    return find_extremes(points)


def _merge_ranges(left: ValueRange, right: ValueRange) -> ValueRange:
    return np.minimum(left[0], right[0]), np.maximum(left[1], right[1])


def _map_with_range[T](map_function: Callable[[Chunk], T], chunk: Chunk) -> tuple[T, ValueRange]:
    return map_function(chunk), _find_range(chunk)


def _merge_with_ranges[T](
    merge: Callable[[T, T], T], left: tuple[T, ValueRange], right: tuple[T, ValueRange]
) -> tuple[T, ValueRange]:
    return merge(left[0], right[0]), _merge_ranges(left[1], right[1])


def _count_tail_values(quantizer: Quantizer, bins: HistogramBins, chunk: Chunk) -> NDArray[Any]:
    """Return the (tail, band, bin) counts, for one tail only if both have the same bins."""
    points = quantizer.encode_points(chunk.extract_points())
    is_shared = np.array_equal(*bins.start) and np.array_equal(*bins.shift)
    tails = range(1 if is_shared else 2)
    return np.array(
        [count_band_values(points, chunk.weights, bins.start[i], bins.shift[i], bins.length) for i in tails]
    )


def _compute_products(encoder: FeatureEncoder, chunk: Chunk) -> CrossProducts:
    return _sum_products(encoder(chunk), chunk.weights)


def _sum_products(points: NDArray[Any], weights: NDArray[np.uint32] | None = None) -> CrossProducts:
    if weights is None and points.itemsize <= 2 and points.shape[1] < MIN_BLAS_BAND_COUNT:
        return CrossProducts(shift_to_limbs(sum_narrow_products(points), 0))
    return compute_cross_products(points, weights)


def _compute_difference_products(encoder: FeatureEncoder, halo: Halo, chunk: Chunk) -> CrossProducts:
    return reduce(CrossProducts.merge_products, map(_sum_products, _iterate_differences(encoder, halo, chunk)))


def _iterate_differences(encoder: FeatureEncoder, halo: Halo, chunk: Chunk) -> Iterator[NDArray[Any]]:
    """Yield the stored form of the (pair, feature) differences of neighbours, a part of the chunk at a time."""
    feature_count = encoder.pipeline.feature_count
    for window in split_into_strips(chunk.window, feature_count, halo):
        strip = chunk.select_window(window).expand_by_halo(halo)
        points = encoder(strip)
        valid = strip.valid
        if valid is None:
            values = points.reshape(*strip.shape, feature_count)
        else:
            values = np.zeros((*strip.shape, feature_count), points.dtype)
            values[valid] = points
        for first, second in iterate_pair_indices(window, strip.window, halo):
            differences = _subtract_stored_values(values[second], values[first]).reshape(-1, feature_count)
            yield differences if valid is None else differences.compress((valid[first] & valid[second]).ravel(), axis=0)


def _subtract_stored_values(left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
    """Return `left - right` plus half the range of an unsigned type of at least 16 bits, clamped to that range."""
    bit_count = max(16, 8 * left.itemsize)
    differences: NDArray[Any] = np.subtract(left, right, dtype=f"i{bit_count // 4}")
    differences += 2 ** (bit_count - 1)
    return differences.clip(0, 2**bit_count - 1).astype(f"u{bit_count // 8}", order="C")


def _compute_sums(encoder: FeatureEncoder, chunk: Chunk) -> ClassSums:
    points = encoder(chunk)
    return compute_class_sums(points, chunk.weights, np.zeros(len(points), np.uint8), 1)
