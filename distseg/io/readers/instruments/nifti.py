"""NIfTI volumes, whose header nibabel reads."""

from dataclasses import replace
from typing import Any

lazy import nibabel

from distseg.core.errors import InputError
from distseg.core.options import InputOptions
from distseg.io.readers.axes import validate_level
from distseg.io.readers.base import Layer
from distseg.io.readers.instruments.base import InstrumentDriver, create_calibration, create_layer
from distseg.io.readers.instruments.raw import RawArray

DIMS = ("x", "y", "z", "t", "c", None, None)  # The fifth axis holds the components of a vector.
MICRONS_PER_UNIT = {"meter": 1e6, "mm": 1e3, "micron": 1.0, "unknown": 1e3}  # Viewers assume millimetres.
SECONDS_PER_UNIT = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}
LABEL_INTENT = 1002


class NiftiDriver(InstrumentDriver):
    description = "a NIfTI volume"
    module_names = ("nibabel", "zlib_ng")
    suffixes = (".nii", ".nii.gz")

    def open_layer(self, source: str, options: InputOptions) -> Layer:
        validate_level(source, options.level, 1)
        image = nibabel.load(source)
        if not isinstance(image, nibabel.Nifti1Image):
            raise InputError(f"{source} holds CIFTI data, which is not a grid of voxels; convert it to a volume.")
        header: Any = image.header
        proxy: Any = image.dataobj
        # The first axis varies fastest.
        dims = list(reversed(DIMS[: len(proxy.shape)]))
        shape = tuple(map(int, reversed(proxy.shape)))
        dtype = proxy.dtype
        if dtype.names:  # The samples of RGB or RGBA.
            dims, shape, dtype = [*dims, "s"], (*shape, len(dtype.names)), dtype[0]
        array = RawArray(source, dtype, proxy.offset, shape, dims.index("x") - 1)

        length_unit, time_unit = header.get_xyzt_units()
        microns = MICRONS_PER_UNIT[length_unit]
        steps = dict(zip("xyzt", map(float, header["pixdim"][1:5]), strict=True))
        frame_seconds = steps["t"] * SECONDS_PER_UNIT.get(time_unit, 0)
        georeference = create_calibration({axis: steps[axis] * microns for axis in "xyz"}, frame_seconds)
        if world_space := int(header["sform_code"] or header["qform_code"]):
            matrix = header.get_best_affine()[:3] * microns / MICRONS_PER_UNIT["mm"]
            georeference = replace(georeference, world_matrix=tuple(matrix.ravel().tolist()), world_space=world_space)
        layer = create_layer(source, array, dims, options, georeference, is_slow_to_decode=array.is_compressed)
        nodata = 0 if header["intent_code"] == LABEL_INTENT else None
        units: dict[str, Any] = {"scale": float(proxy.slope), "offset": float(proxy.inter), "nodata": nodata}
        return layer.replace_raster(bands=tuple(replace(band, **units) for band in layer.raster.bands))
