"""The description of a raster and its plan that `info` returns."""

import math
from typing import Any

from distseg.core.raster import Band, Product, Raster
from distseg.runtime.planning import FitPlan, Resources


def describe_raster(raster: Raster, plan: FitPlan, resources: Resources) -> dict[str, Any]:
    georeference = raster.georeference
    return {
        "name": raster.name,
        "product": raster.product and _describe_product(raster.product),
        "axes": [*raster.stack_axes, "y", "x"],
        "shape": list(raster.shape),
        "height": raster.shape[-2],
        "width": raster.shape[-1],
        "bands": list(map(_describe_band, raster.bands)),
        "masked": raster.is_masked,
        "fill": list(raster.fill_values),
        "levels": raster.level_count,
        "crs": georeference.crs,
        "transform": georeference.transform,
        "gcps": len(georeference.gcps),
        "rpcs": bool(georeference.rpcs),
        "microns": georeference.microns,
        "z_microns": georeference.z_microns,
        "times": [time.isoformat() for time in georeference.times],
        "frame_seconds": georeference.frame_seconds,
        "notes": list(raster.notes),
        "plan": {
            "cluster": resources.is_distributed,
            "threads": plan.scan.thread_count,
            "memory_limit": resources.memory_bytes,
            "chunks": len(plan.scan.grid),
            "tasks": len(plan.scan.batches),
            "chunk_shape": list(plan.scan.grid.largest_chunk_shape),
            "counted": plan.is_counted,
            "spilled": plan.is_spilled,
        },
    }


def _describe_product(product: Product) -> dict[str, Any]:
    return {"description": product.description, "acquired": product.acquired and product.acquired.isoformat()}


def _describe_band(band: Band) -> dict[str, Any]:
    nodata = band.nodata if band.nodata is None or math.isfinite(band.nodata) else str(band.nodata)
    return {
        "number": band.number,
        "name": band.display_name,
        "common_name": band.common_name,
        "expression": band.expression,
        "dtype": band.dtype.name,
        "nodata": nodata,
        "scale": band.scale,
        "offset": band.offset,
    }
