from pathlib import Path

import pytest

from distseg import InputError
from distseg.core.legend_table import LegendTable
from distseg.core.sizes import normalize_size

CLEAN = "class,name,colour\n2,forêt,\n1,water,#0000ff\n3,Forêt,#008000\n4,,\n"


def read_legend(text, encoding="utf-8"):
    Path("legend.csv").write_bytes(text.encode(encoding))
    return LegendTable.from_option("legend.csv")


def test_merge_classes_numbers_names_by_first_row():
    legend = read_legend(CLEAN)
    assert legend.label_values == (2, 1, 1, 0)
    merged = legend.merge_classes([(9, 9, 9)] * 4)
    assert (merged.names, merged.hex_colours) == (("forêt", "water"), ["#008000", "#0000ff"])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("water", "water\xa0\0"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("class,name,colour", " Class , NAME,Color").replace("#0000ff", "0000FF"),
        "Land cover, 1999,\n\n" + CLEAN.replace("\n", "\n,,\n"),
        CLEAN.replace("1,water,#0000ff", '1.0, "water",#00f').replace("4,,", "4"),
    ],
)
def test_from_option_reads_spreadsheet_variants(text):
    assert read_legend(text) == read_legend(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("#008000", "green", "row 4: the colour 'green'"),
        ("3,Forêt", ",Forêt", "row 4: the class ''"),
        ("3,Forêt", "2,Forêt", "row 4: class 2 is listed twice"),
        ("3,Forêt", "5,Forêt", "no row for class 3"),
        ("water", "water,deep", "row 3 has more cells"),
        ("name", "label", "no header with the columns class and name"),
    ],
)
def test_from_option_names_row_of_error(old, new, message):
    with pytest.raises(InputError, match=message):
        read_legend(CLEAN.replace(old, new))


def test_from_option_refuses_other_encoding():
    with pytest.raises(InputError, match="CSV UTF-8"):
        read_legend(CLEAN, "cp1252")


def test_normalize_size_accepts_typographic_units():
    assert list(map(normalize_size, ["0.50 HA", "20 µm²", "1e3m^2", 0])) == ["0.5ha", "20um2", "1000m2", "0px"]
    for value in (50, "-1px", "2acre", "1e999px"):
        with pytest.raises(ValueError, match="a number with a unit"):
            normalize_size(value)
