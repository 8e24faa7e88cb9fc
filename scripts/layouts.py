"""One scene stored in many storage layouts, for the tests and the benchmark."""

from pathlib import Path
from typing import Any

import rasterio
import rasterio.shutil
import tifffile
import zarr
from numpy.typing import NDArray

GEOREFERENCE = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)}


def write_multispectral_layouts(image: NDArray[Any], directory: Path) -> dict[str, Path]:
    """Write a (y, x, band) uint16 image in ten layouts, and return their paths by name."""
    height, width, band_count = image.shape
    tiled: dict[str, Any] = {"tiled": True, "blockxsize": 512, "blockysize": 512}

    def write_with_gdal(name: str, bands: NDArray[Any], driver: str = "GTiff", **options: object) -> Path:
        with rasterio.open(
            directory / name, "w", driver, width, height, bands.shape[2], dtype=image.dtype, **GEOREFERENCE, **options
        ) as file:
            file.write(bands.transpose(2, 0, 1))
        return directory / name

    (directory / "bands").mkdir()
    for band in range(band_count):
        write_with_gdal(f"bands/B{band + 1}.tif", image[..., band : band + 1], **tiled)
    sources = "".join(
        f'<VRTRasterBand dataType="UInt16" band="{number}"><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">bands/B{number}.tif</SourceFilename></SimpleSource></VRTRasterBand>'
        for number in range(1, band_count + 1)
    )
    (directory / "stack.vrt").write_text(
        f'<VRTDataset rasterXSize="{width}" rasterYSize="{height}">{sources}</VRTDataset>'
    )
    tifffile.imwrite(
        directory / "one-strip.tif", image, photometric="minisblack", planarconfig="contig", rowsperstrip=height
    )
    zarr.create_array(directory / "v2.zarr", data=image, chunks=(1024, 1024, band_count), zarr_format=2)
    zarr.create_array(directory / "v3.zarr", data=image.transpose(2, 0, 1), chunks=(1, 1024, 1024), zarr_format=3)
    return {
        "tiled": write_with_gdal("tiled.tif", image, **tiled),
        "one-row strips": write_with_gdal("rows.tif", image, blockysize=1),
        "one uncompressed strip": directory / "one-strip.tif",
        "planar": write_with_gdal("planar.tif", image, interleave="band", **tiled),
        "big-endian": write_with_gdal("big.tif", image, endianness="big", bigtiff="yes", **tiled),
        "per-band files": directory / "bands",
        "VRT": directory / "stack.vrt",
        "ENVI": write_with_gdal("envi.img", image, "ENVI", interleave="bil"),
        "Zarr v2": directory / "v2.zarr",
        "Zarr v3": directory / "v3.zarr",
    }


def write_rgb_layouts(image: NDArray[Any], directory: Path) -> dict[str, Path]:
    """Write a (y, x, 3) uint8 image in eight formats, and return their paths by name."""
    tiled: dict[str, Any] = {"tile": (256, 256), "photometric": "rgb"}
    tifffile.imwrite(directory / "a.ome.tif", image, compression="zlib", metadata={"axes": "YXS"}, **tiled)
    tifffile.imwrite(directory / "a.svs", image, compression="jpeg", description="Aperio Image", metadata=None, **tiled)
    tifffile.imwrite(source := directory / "a.tif", image, **tiled)
    lossless: dict[str, Any] = {"reversible": "yes", "quality": 100}
    for name, driver, options in [("png", "PNG", {"zlevel": 1}), ("jpg", "JPEG", {}), ("jp2", "JP2OpenJPEG", lossless)]:
        rasterio.shutil.copy(source, directory / f"a.{name}", driver=driver, **options)
    rasterio.shutil.copy(source, directory / "a.nc", driver="netCDF")
    group = zarr.create_group(directory / "a.ome.zarr", zarr_format=2)
    group.create_array("0", data=image.transpose(2, 0, 1), chunks=(1, 1024, 1024))
    group.attrs["multiscales"] = [{"version": "0.3", "axes": list("cyx"), "datasets": [{"path": "0"}]}]
    names = {"TIFF": "tif", "OME-TIFF": "ome.tif", "OME-Zarr": "ome.zarr", "NetCDF": "nc", "PNG": "png"}
    names |= {"JPEG 2000": "jp2", "lossy JPEG": "jpg", "lossy SVS": "svs"}
    return {layout: directory / f"a.{suffix}" for layout, suffix in names.items()}
