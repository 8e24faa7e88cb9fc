"""Builds the dataset of a product from the bands that its metadata declares."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from distseg.core.errors import InputError, format_option
from distseg.core.options import InputOptions
from distseg.core.raster import Product
from distseg.io.readers.base import SourceDataset
from distseg.io.readers.products.layers import ProductBand, defer_layer
from distseg.io.readers.products.quality import check_cloud_layer, find_quality_layers


def create_dataset(
    name: str,
    product: Product,
    bands: Sequence[ProductBand],
    files: Sequence[str],
    options: InputOptions,
    notes: tuple[str, ...] = (),
) -> SourceDataset:
    if not bands:
        raise InputError(f"{name} holds no band file; download the product again.")
    return SourceDataset(
        name,
        layers=(),
        files=tuple(files),
        notes=notes + check_cloud_layer(name, bands, options),
        product=product,
        deferred_layers=tuple(defer_layer(name, band, options) for band in bands),
        quality_layers=find_quality_layers(name, bands),
    )


def create_several_products_error(name: str, product_count: int, metadata_pattern: str) -> InputError:
    return InputError(
        f"{name} holds {product_count} products; pass one by its {metadata_pattern} file, or all those files with "
        f"{format_option('mosaic', True)} or to `distseg batch`."
    )


def parse_time(text: str | None) -> datetime | None:
    """Parse an ISO 8601 time, which is in UTC unless it says otherwise."""
    time = datetime.fromisoformat(text) if text else None
    return time and time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)


@contextmanager
def translate_metadata_errors(name: str) -> Iterator[None]:
    """Raise `InputError` for a document that does not parse, or that lacks a field or has one of another type."""
    try:
        yield
    except InputError:
        raise
    except (SyntaxError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"the metadata of {name} is truncated or damaged ({detail}); download it again.") from None
