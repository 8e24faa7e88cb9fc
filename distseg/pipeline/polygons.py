"""The polygons of a prediction."""

from collections.abc import Iterator

from distseg.io.vector_writers import PolygonBatch, PolygonSchema
from distseg.pipeline.prediction import Prediction
from distseg.postprocessing.pixel_area import PixelAreas
from distseg.postprocessing.polygons import Polygonizer
from distseg.scan.context import RunContext


def trace_prediction(prediction: Prediction, context: RunContext) -> tuple[Iterator[PolygonBatch], PolygonSchema]:
    """Find and count the regions now. Their polygons are traced as the batches are consumed."""
    raster = prediction.raster
    plane_areas = PixelAreas.from_georeference(raster.georeference, raster.shape)
    schema = PolygonSchema(
        legend=prediction.labels.legend,
        crs=raster.georeference.crs,
        transform=prediction.frame.transform,
        area_field=f"area_{plane_areas.unit}",
        plane_axes=raster.stack_axes,
    )
    polygonizer = Polygonizer.from_labels(prediction.labels, context)
    return polygonizer.trace_polygons(schema.transform, plane_areas), schema
