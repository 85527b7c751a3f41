"""Barcodes and features beside an mtx, as pandas and R save them."""

import csv

import numpy as np
import pandas as pd
import pytest

import cellpipes
from tests.catalog import samples
from tests.catalog.samples import TENX_BARCODES, TENX_COUNTS, TENX_FEATURES, rewrite, table
from tests.catalog.test_formats import assert_is_the_tenx_sample

BARCODES = pd.DataFrame({"x": TENX_BARCODES})
FEATURES = pd.DataFrame(TENX_FEATURES, columns=["V1", "V2", "V3"])


def write_table(frame, *, sep=" ", quote=True, row_names=True, col_names=True):
    """Return what R's `write.table` writes. `col_names=None` is its NA, as in `write.csv`."""
    heading = [] if col_names is False else [[""] * (col_names is None) + list(frame)]
    rows = [[str(i + 1)] * row_names + list(row) for i, *row in frame.itertuples()]
    return "".join(
        sep.join(f'"{field}"' if quote else field for field in row) + "\n" for row in heading + rows
    )


def filtered(frame):
    return frame.set_axis(frame.index * 3 + 2)


WRITERS = {
    "pandas": lambda frame: frame.to_csv(),
    "pandas, tabs": lambda frame: frame.to_csv(sep="\t"),
    "pandas, no heading": lambda frame: frame.to_csv(header=False),
    "pandas, tabs, no heading": lambda frame: frame.to_csv(sep="\t", header=False),
    "pandas, numbered columns": lambda frame: pd.DataFrame(frame.to_numpy()).to_csv(sep="\t"),
    "pandas, named index": lambda frame: frame.to_csv(sep="\t", index_label="row"),
    "pandas, filtered": lambda frame: filtered(frame).to_csv(sep="\t"),
    "pandas, filtered, no heading": lambda frame: filtered(frame).to_csv(sep="\t", header=False),
    "pandas, quotes": lambda frame: frame.to_csv(quoting=csv.QUOTE_NONNUMERIC),
    "R": write_table,
    "R, tabs": lambda frame: write_table(frame, sep="\t"),
    "R, tabs, no quotes": lambda frame: write_table(frame, sep="\t", quote=False),
    "R, tabs, no heading": lambda frame: write_table(frame, sep="\t", quote=False, col_names=False),
    "R, no row names": lambda frame: write_table(frame, row_names=False),
    "R, csv": lambda frame: write_table(frame, sep=",", col_names=None),
    "R, csv2": lambda frame: write_table(frame, sep=";", col_names=None),
}


def folder_with(folder, **texts):
    samples.write_mtx(folder)
    for name, text in texts.items():
        (folder / f"{name}.tsv").write_text(text)
    return folder


@pytest.mark.parametrize("writer", WRITERS)
def test_row_numbers_are_not_names(tmp_path, writer):
    write = WRITERS[writer]
    assert_is_the_tenx_sample(
        cellpipes.open(folder_with(tmp_path, barcodes=write(BARCODES), features=write(FEATURES)))
    )


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("writer", [name for name in WRITERS if name != "pandas, filtered, no heading"])
def test_row_numbers_before_genes_with_no_type(tmp_path, writer, width):
    var = cellpipes.open(folder_with(tmp_path, features=WRITERS[writer](FEATURES.iloc[:, :width]))).var["rna"]
    assert list(var.index) == list(FEATURES.iloc[:, width - 1])
    assert var.to_dict("list") == {"gene_ids": list(FEATURES["V1"])}


@pytest.mark.parametrize(
    ("ids", "third"),
    [(range(1, 7), "Gene Expression"), (range(1, 7), "protein_coding"), ([7157, 1, 9, 20, 3, 4], "")],
    ids=str,
)
def test_ids_that_are_numbers_stay(tmp_path, ids, third):
    text = "".join(f"{number}\t{name}\t{third}\n" for number, name in zip(ids, "pqrstu", strict=True))
    var = cellpipes.open(folder_with(tmp_path, features=text)).var["rna"]
    assert var["gene_ids"].to_dict() == dict(zip("pqrstu", map(str, ids), strict=True))


@pytest.mark.parametrize(
    ("barcodes", "rest"),
    [
        (["1", "2", "3", "4"], ""),
        (["1", "2", "3", "4"], "\tsample"),
        (["10,20", "10,21", "11,20", "11,21"], ""),
        (["day 1 A", "day 1 C", "day 2 A", "day 2 C"], ""),
    ],
    ids=str,
)
def test_barcodes_with_numbers_commas_or_spaces_stay(tmp_path, barcodes, rest):
    cells = cellpipes.open(folder_with(tmp_path, barcodes="".join(f"{name}{rest}\n" for name in barcodes)))
    assert list(cells.obs.index) == barcodes


def test_a_saved_obs_and_var(tmp_path):
    obs = pd.DataFrame({"sample": list("pqrs")}, TENX_BARCODES)
    var = FEATURES.set_axis(["gene_ids", "name", "feature_types"], axis=1).set_index("name").rename_axis(None)
    texts = {"barcodes": obs.to_csv(sep="\t"), "features": var.assign(n_cells=3).to_csv(sep="\t")}
    assert_is_the_tenx_sample(cellpipes.open(folder_with(tmp_path, **texts)))


def test_columns_in_another_order(tmp_path):
    text = FEATURES.iloc[:, ::-1].to_csv(sep="\t", header=False, index=False)
    with pytest.raises(ValueError, match="Order its columns as id, name, type"):
        cellpipes.open(folder_with(tmp_path, features=text))


def test_fields_that_spaces_do_not_tell_apart(tmp_path):
    with pytest.raises(ValueError, match=r"features\.tsv has spaces between.*Save it with tabs"):
        cellpipes.open(folder_with(tmp_path, features=write_table(FEATURES, quote=False)))


@pytest.mark.parametrize("options", [{}, {"header": False}, {"header": False, "index": False}], ids=str)
@pytest.mark.parametrize("chromosome", ["chr1", "1"])
def test_peaks(tmp_path, chromosome, options):
    (samples.write_mtx(tmp_path) / "features.tsv").unlink()
    peaks = pd.DataFrame({"chromosome": chromosome, "start": range(6), "end": 9})
    peaks.to_csv(tmp_path / "peaks.bed", sep="\t", **options)
    assert list(table(cellpipes.open(tmp_path), "atac")) == [f"{chromosome}:{i}-9" for i in range(6)]


@pytest.mark.parametrize("spell", [str.upper, str.lower, "\N{NO-BREAK SPACE}", "  ", "_", ""], ids=repr)
@pytest.mark.parametrize("is_h5", [False, True])
def test_a_feature_type_however_it_is_spelled(tmp_path, is_h5, spell):
    types = ["Gene Expression", "Antibody Capture", *["CRISPR Guide Capture"] * 3, "Gene Expression"]
    for i in (0, 1, 2):
        types[i] = spell(types[i]) if callable(spell) else types[i].replace(" ", spell)
    if is_h5:
        path = samples.write_tenx_h5(tmp_path / "a.h5")
        rewrite(path, "matrix/features/feature_type", np.array([kind.encode() for kind in types]))
    else:
        path = folder_with(
            tmp_path, features=FEATURES.assign(V3=types).to_csv(sep="\t", index=False, header=False)
        )
    cells = cellpipes.open(path)
    (batch,) = cells.batch(4).densify()
    expected = {"rna": [0, 5], "prot": [1], "CRISPR Guide Capture": [2, 3, 4]}
    assert list(cells.var) == list(expected)
    for key, columns in expected.items():
        np.testing.assert_array_equal(batch[key], TENX_COUNTS[:, columns])
