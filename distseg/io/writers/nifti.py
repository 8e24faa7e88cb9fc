"""The writer of NIfTI-1 labels."""

import gzip
import importlib.util
import io
from contextlib import ExitStack
from typing import Any

import numpy as np
lazy import nibabel

from distseg.core.errors import InputError
from distseg.core.paths import OutputPath
from distseg.core.raster import Raster
from distseg.core.windows import ChunkGrid
from distseg.io.destinations.base import PendingOutput
from distseg.io.writers.base import RasterWriter
from distseg.io.writers.tile_store import write_tile_stores
from distseg.scan.context import RunContext, States
from distseg.scan.lazy_raster import TILE_SIDE, LazyRaster

MAX_SIDE = 2**15 - 1
MICRONS_PER_MILLIMETRE = 1000


class NiftiWriter(RasterWriter):
    """Writes the voxels in the order in which they were read, with the source's matrix to anatomical space."""

    suffixes = (".nii", ".nii.gz")

    def validate_target(self, path: OutputPath, raster: Raster) -> None:
        if not importlib.util.find_spec("nibabel"):
            raise InputError(f"{path}: writing NIfTI needs nibabel; run pip install 'distseg[microscopy]'.")
        if max(raster.shape) > MAX_SIDE:
            raise InputError(f"{path}: NIfTI holds at most {MAX_SIDE:,} voxels a side; write .ome.zarr or .ome.tif.")

    def write_raster(self, raster: LazyRaster, output: PendingOutput, context: RunContext) -> States:
        [tiles], states = write_tile_stores(raster, output, context, with_overviews=False)
        strips = ChunkGrid(raster.shape, (*[1] * (len(raster.shape) - 2), TILE_SIDE, raster.shape[-1]))
        with ExitStack() as stack:
            file: io.BufferedIOBase = stack.enter_context(output.path.open("wb"))
            if output.path.suffix.lower() == ".gz":
                file = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0))
            _create_header(raster).write_to(file)
            # NIfTI's x varies fastest, which is the C order of (t, z, y, x).
            for window in strips:
                file.write(tiles.read_window(window, (0,))[0].tobytes())
        return states


def _create_header(raster: LazyRaster) -> Any:
    georeference = raster.source.georeference
    lengths = raster.source.stack_lengths
    height, width = raster.shape[-2:]
    header: Any = nibabel.Nifti1Header()  # type: ignore[no-untyped-call]
    header.set_data_dtype(raster.dtype)
    header.set_data_shape((width, height, lengths.get("z", 1), *([lengths["t"]] if "t" in lengths else [])))
    header.set_intent("label")
    matrix = np.eye(4)
    if georeference.world_matrix:
        matrix[:3] = np.reshape(georeference.world_matrix, (3, 4))
    elif microns := georeference.microns:
        sizes = microns[1], microns[0], georeference.z_microns or microns[0]
        matrix[:3, :3] = np.diag(sizes) / MICRONS_PER_MILLIMETRE
    # The qform also sets the voxel size. Without a code, viewers take the matrix for no position in space.
    code = georeference.world_space if georeference.world_matrix else 0
    header.set_qform(matrix, code)
    header.set_sform(matrix, code)
    header["pixdim"][4] = georeference.frame_seconds or 1
    is_calibrated = georeference.world_matrix or georeference.microns
    header.set_xyzt_units("mm" if is_calibrated else None, "sec" if georeference.frame_seconds else None)
    return header
