"""The commands. Each calls one public function and prints its result."""

import json
import sys
from pathlib import Path
from typing import Any

import click

import distseg
from distseg.cli.formatting import format_assessment, format_description, format_sweep_table
from distseg.cli.options import (
    SectionedCommand,
    add_option_groups,
    add_output_option,
    field_option,
    inputs_argument,
    json_option,
    labels_option,
    verbosity_options,
)
from distseg.cli.progress import capture_log_messages, display_progress
from distseg.core.options import (
    APPLY_GROUPS,
    BATCH_GROUPS,
    CONVERT_GROUPS,
    FIT_GROUPS,
    LEGEND_GROUPS,
    SEGMENT_GROUPS,
    ExecutionOptions,
    OutputOptions,
)
lazy from distseg.demo import run_demo

EXIT_SCENES_FAILED = 3


class _CommandGroup(click.Group):
    command_class = SectionedCommand


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(distseg.__version__, prog_name="distseg")
def cli() -> None:
    """Exact K-means segmentation of large rasters that finds the number of classes itself.

    \b
      distseg demo
      distseg segment scene.tif -o labels.tif
      distseg apply labels.model.json scene.tif -k 8 -o eight.tif
    """


@cli.command("segment")
@inputs_argument
@labels_option
@verbosity_options
@add_option_groups(SEGMENT_GROUPS)
def run_segment(inputs: tuple[str, ...], output: str, as_json: bool, quiet: bool, **options: Any) -> None:
    """Fit, choose K and label. The model is saved beside LABELS.

    Several INPUTs, or a directory, are the bands of one scene, unless --mosaic joins them as scenes. An INPUT may be a
    Sentinel-2, Landsat or STAC product. If the run is stopped, the same command resumes it.

    \b
      distseg segment scene.tif -o labels.tif --report report.html --table classes.csv
      distseg segment landsat/ --bands B4,B5,B6 -k 6 -o labels.tif
      distseg segment slide.svs -o labels.ome.tif --memory-limit 2GB
    """
    _validate_zones(options, "table")
    with display_progress(quiet) as progress, capture_log_messages() as notes:
        model = distseg.segment(inputs, output, progress=progress, **options).model
    _print_model(
        model, notes, f"Wrote {_list_outputs(output, options)}; the model is beside the labels.", as_json, quiet
    )


@cli.command("fit")
@inputs_argument
@add_output_option("MODEL.json", "The model.")
@verbosity_options
@add_option_groups(FIT_GROUPS)
def run_fit(inputs: tuple[str, ...], output: str, as_json: bool, quiet: bool, **options: Any) -> None:
    """Fit and choose K, without labelling.

    \b
      distseg fit scene.tif -o model.json --k-max 12
    """
    with display_progress(quiet) as progress, capture_log_messages() as notes:
        model = distseg.fit(inputs, output, progress=progress, **options)
    _print_model(model, notes, f"Wrote {output}.", as_json, quiet)


@cli.command("apply")
@click.argument("model", metavar="MODEL.json")
@inputs_argument
@labels_option
@click.option("-k", "k", type=int, metavar="N", help="Any K of the model's sweep.  [default: the chosen one]")
@verbosity_options
@add_option_groups(APPLY_GROUPS)
def run_apply(model: str, inputs: tuple[str, ...], output: str, as_json: bool, quiet: bool, **options: Any) -> None:
    """Label with any K of a saved sweep.

    \b
      distseg apply labels.model.json scene.tif -k 8 -o eight.tif
    """
    _validate_zones(options, "table")
    with display_progress(quiet) as progress:
        result = distseg.apply(model, inputs, output, progress=progress, **options)
    summary = {"k": result.k, "output": output, "notes": result.notes}
    print_result(summary, f"Wrote {_list_outputs(output, options)}, with K = {result.k}.", as_json, quiet)


@cli.command("legend")
@click.argument("model", metavar="MODEL.json")
@click.argument("inputs", nargs=-1, metavar="[INPUT...]")
@add_output_option("LEGEND.csv", "The legend.")
@click.option("-k", "k", type=int, metavar="N", help="Any K of the model's sweep.  [default: the chosen one]")
@click.option("--reference", metavar="FILE", help="Name each class by these polygons, points or raster.")
@field_option
@verbosity_options
@add_option_groups(LEGEND_GROUPS)
def run_legend(model: str, inputs: tuple[str, ...], output: str, as_json: bool, quiet: bool, **options: Any) -> None:
    """Write the class names and colours that --legend takes.

    Edit the file at will: classes of one name merge, and an empty name gives nodata.

    \b
      distseg legend clusters.model.json -o legend.csv
      distseg legend clusters.model.json scene.tif --reference train.gpkg --field class -o legend.csv
    """
    with display_progress(quiet) as progress, capture_log_messages() as notes:
        table = distseg.legend(model, inputs or None, output, progress=progress, **options)
    summary = {"output": output, "classes": json.loads(table.to_json(orient="records")), "notes": notes}
    print_result(summary, f"{table.to_string(index=False, na_rep='')}\nWrote {output}.", as_json, quiet)


@cli.command("assess")
@click.argument("labels")
@click.argument("reference")
@field_option
@click.option("--table", metavar="MATRIX.csv", help="Write the confusion matrix.")
@click.option("--report", metavar="FILE.html", help="Write a page with the matrix and its measures.")
@click.option("--overwrite", is_flag=True, help="Replace outputs that exist.")
@verbosity_options
@add_option_groups([ExecutionOptions])
def run_assess(labels: str, reference: str, as_json: bool, quiet: bool, **options: Any) -> None:
    """Compare labels with reference polygons, points or a raster.

    For two label rasters the matrix is the table of change, in area.

    \b
      distseg assess cover.tif test.gpkg --field class --report accuracy.html
      distseg assess 1999.tif 2002.tif --table change.csv
    """
    with display_progress(quiet) as progress:
        assessment = distseg.assess(labels, reference, progress=progress, **options)
    print_result(assessment.summary(), format_assessment(assessment), as_json, quiet)


@cli.command("batch")
@click.argument("scenes", nargs=-1, required=True, metavar="SCENE...")
@add_output_option("DIR", "The directory for each scene's labels and model, and for summary.jsonl.")
@click.option("--shared", is_flag=True, help="Fit one model on all the scenes, so that their classes agree.")
@click.option("--apply", metavar="MODEL.json", help="Label every scene with this model.")
@click.option("--tables", is_flag=True, help="Also write each scene's class table.")
@click.option("--reports", is_flag=True, help="Also write each scene's report.")
@click.option("--polygons", is_flag=True, help="Also write each scene's polygons, as GeoPackage.")
@click.option("--confidence", is_flag=True, help="Also write each scene's confidence image.")
@verbosity_options
@add_option_groups(BATCH_GROUPS)
def run_batch(scenes: tuple[str, ...], output: str, as_json: bool, quiet: bool, **options: Any) -> None:
    """Segment many scenes, skipping those that are current and continuing past bad ones.

    A SCENE is a file, or a directory of bands.

    \b
      distseg batch photos/*.jpg -o labels/
      distseg batch dates/* -o labels/ --shared --tables --cluster slurm.yaml
      distseg batch new/*.tif -o labels/ --apply june.model.json
    """

    def print_outcome(outcome: distseg.Outcome) -> None:
        if outcome.error:
            print(f"distseg: {outcome.error}", file=sys.stderr)
        class_count = f", K = {outcome.k}" if outcome.k else ""
        print_result(outcome.to_dict(), f"{outcome.scene}: {outcome.status}{class_count}", as_json, quiet)

    _validate_zones(options, "tables")
    with display_progress(quiet, skip_short_stages=True) as progress:
        outcomes = distseg.batch(scenes, output, on_scene=print_outcome, progress=progress, **options)
    sys.exit(EXIT_SCENES_FAILED if any(outcome.error for outcome in outcomes) else 0)


@cli.command("info")
@inputs_argument
@json_option
@add_option_groups(FIT_GROUPS)
def run_info(inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Show how distseg reads an image, and how it would run.

    \b
      distseg info landsat/ --memory-limit 2GB
    """
    with display_progress(quiet=True):
        description = distseg.info(inputs, **options)
    print_result(description, format_description(description), as_json, quiet=False)


@cli.command("convert")
@inputs_argument
@add_output_option("STORE.zarr", "The copy.")
@verbosity_options
@add_option_groups(CONVERT_GROUPS)
def run_convert(inputs: tuple[str, ...], output: str, as_json: bool, quiet: bool, **options: Any) -> None:
    """Make a chunked Zarr copy, with its metadata.

    \b
      distseg convert B02.jp2 B03.jp2 B04.jp2 -o scene.zarr
    """
    with display_progress(quiet) as progress:
        distseg.convert(inputs, output, progress=progress, **options)
    print_result({"output": output}, f"Wrote {output}.", as_json, quiet)


@cli.command("demo")
@add_output_option("DIR", "The directory to write to.", default="distseg-demo", show_default=True)
@verbosity_options
def run_demo_command(output: str, overwrite: bool, as_json: bool, quiet: bool) -> None:
    """Generate a scene, segment it and write its report.

    \b
      distseg demo -o first-look
    """
    with display_progress(quiet) as progress, capture_log_messages() as notes:
        model = run_demo(Path(output), overwrite, progress)
    _print_model(model, notes, f"Wrote the scene and its results to {output}; open report.html there.", as_json, quiet)


def print_result(summary: dict[str, Any], text: str, as_json: bool, quiet: bool) -> None:
    if as_json or not quiet:
        print(json.dumps(summary) if as_json else text, flush=True)


def _print_model(model: distseg.Model, notes: list[str], last_line: str, as_json: bool, quiet: bool) -> None:
    print_result(model.summary() | {"notes": notes}, f"{format_sweep_table(model)}\n{last_line}", as_json, quiet)


def _validate_zones(options: dict[str, Any], table_option: str) -> None:
    if options["zones"] and not options[table_option]:
        raise click.UsageError(f"--zones divides the class table; also pass --{table_option}.")


def _list_outputs(output: str, options: dict[str, Any]) -> str:
    return ", ".join([output, *(options[name] for name in OutputOptions.get_specs() if options[name])])
