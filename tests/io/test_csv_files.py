import csv
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from distseg.io.csv_files import write_csv


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text('=+-@;,\t\n\r" a1', max_size=8), st.sampled_from(",;\t"))
def test_write_csv_yields_no_formula_for_any_delimiter(text, delimiter):
    write_csv(Path("a.csv"), [text, f"mean_{text}"], [["name", text]])
    with open("a.csv", encoding="utf-8", newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
    assert [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))] == []


def test_write_csv_keeps_numbers_and_ordinary_text():
    write_csv(Path("a.csv"), ["mean_nir-red", "a,b", "c"], [[-1.5, float("nan"), "近赤外"]])
    assert Path("a.csv").read_text("utf-8") == 'mean_nir-red,"a,b",c\n-1.5,,近赤外\n'
