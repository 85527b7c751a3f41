"""Dense tables of counts, as their publishers write them."""

import gzip
import json
import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest

import cellpipes
from cellpipes._cli import main
from cellpipes.formats import CSV

GENES = ["CD3E", "Actb", "MS4A1", "NA"]
CELLS = ["AAACCTGAGAAACCAT-1", "AAACCTGAGAAACCGC-1", "AAACCTGAGAAACCTA-1"]
TABLE = pd.DataFrame([[0, 3, 0, 1], [0, 0, 0, 0], [1200, 0, 2, 0]], CELLS, GENES)
CLEAN = TABLE.to_csv()


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "counts.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "counts.txt"

    return save


def assert_holds(cells, table):
    assert list(cells.obs.index) == list(map(str, table.index))
    assert list(cells.var["X"].index) == list(table.columns)
    found = next(iter(cells.batch(len(cells)).densify()))["X"]
    np.testing.assert_array_equal(found, table.to_numpy(np.float32))


WRITERS = {
    "pandas": lambda table: table.to_csv(),
    "gzipped": lambda table: gzip.compress(table.to_csv(sep="\t").encode()),
    "short header": lambda table: table.to_csv(sep="\t", index_label=False),
    "write.table": lambda table: table.to_csv(sep=" ", index_label=False, quoting=2),
    "all quoted": lambda table: table.to_csv(quoting=1),
    "floats": lambda table: table.astype(float).to_csv(),
    "decimal commas": lambda table: table.astype(float).to_csv(sep=";", decimal=","),
    "Excel": lambda table: f"sep=\n{table.to_csv()},\n".replace("\n", ",\r\n").encode("utf-8-sig"),
    "Excel Unicode text": lambda table: table.to_csv(sep="\t").encode("utf-16"),
    "comments": lambda table: "####\n## a, b\nMy counts\n\n" + table.to_csv().replace(",", " , "),
    "row numbers": lambda table: table.reset_index().to_csv(),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_barcodes_show_the_axis_however_it_was_saved(saved, write, transposed):
    assert_holds(cellpipes.open(saved(write(TABLE.T if transposed else TABLE))), TABLE)


@pytest.mark.parametrize(
    ("title", "names", "transposed"),
    [
        ("Cell_Index", [7243072, 17, 3], False),
        ("cell", [10**18 + 1, 10**18 + 2, 3 * 10**18], False),
        ("cell", ["#1", "#2", "#3"], False),
        ("GENE", ["Granuloma1_1", "Granuloma1_2", "Granuloma1_3"], True),
        ("cell", CELLS, True),
    ],
)
def test_a_title_shows_the_axis(saved, title, names, transposed):
    table = TABLE.set_axis(names)
    assert_holds(cellpipes.open(saved((table.T if transposed else table).to_csv(index_label=title))), table)


def test_merscope_with_no_title(saved):
    table = TABLE.set_axis([10**37, 10**37 + 1, 5]).rename(columns={"NA": "Blank-1"})
    assert_holds(cellpipes.open(saved(table.to_csv())), table)


@pytest.mark.parametrize("names", [None, ["c_1_1_1", "c_1_1_2", "c_1_2_1"]])
def test_cosmx_ids_are_labels_and_its_background_is_no_cell(saved, names):
    ids = pd.DataFrame({"fov": [1, 1, 2], "cell_ID": [1, 2, 1]} | ({"cell": names} if names else {}), CELLS)
    table = pd.concat([ids, TABLE], axis=1)
    cells = cellpipes.open(saved(pd.concat([table[:1].assign(cell_ID=0), table]).to_csv(index=False)))
    assert_holds(cells, TABLE.set_axis(names or ["1_1", "2_1", "1_2"]))
    areas = ids[["fov", "cell_ID"]].assign(area=[5, 6, 7])[::-1]
    assert cells.join(areas, on=["fov", "cell_ID"]).obs["area"].tolist() == [5, 6, 7]


def test_annotations_go_to_obs_and_var(saved):
    cells = cellpipes.open(saved(TABLE.assign(cluster=[2, 0, 2], kind=["T", "B", "T"]).to_csv()))
    assert_holds(cells, TABLE)
    assert cells.obs.to_dict("list") == {"cluster": [2, 0, 2], "kind": ["T", "B", "T"]}
    cells = cellpipes.open(saved(TABLE.T.assign(Length=[9, 8, 7, 6]).to_csv(index_label="Geneid")))
    assert_holds(cells, TABLE)
    assert cells.var["X"]["Length"].tolist() == [9, 8, 7, 6]


@pytest.mark.parametrize("place", [0, 4])
@pytest.mark.parametrize(
    ("genes", "title", "values"),
    [
        (["CD3E", "ACTB", "C1orf112", "LYZ"], "Weight", [70, 81, 70]),
        (["Cd3e", "Actb", "Lyz2", "Cd4"], "passage", [2, 3, 2]),
        (GENES, "G2M", [0.25, 0, 1]),
    ],
)
def test_an_unknown_column_of_numbers_is_not_taken_for_a_gene(saved, genes, title, values, place):
    table = TABLE.set_axis(genes, axis=1)
    both = table.copy()
    both.insert(place, title, values)
    path = saved(both.assign(age=[30, 31, 32]).to_csv())
    for source in (path, CSV(path, rows="cells")):
        with pytest.raises(ValueError, match=rf"'{title}'.* are unlike the others.*labels=\["):
            cellpipes.open(source)
    cells = cellpipes.open(CSV(path, labels=[title]))
    assert_holds(cells, table)
    assert cells.obs.to_dict("list") == {title: values, "age": [30, 31, 32]}
    assert_holds(cellpipes.open(CSV(path, labels=[])), both)
    with pytest.raises(KeyError, match=r"no column 'Age' for labels=. Did you mean 'age'"):
        cellpipes.open(CSV(path, labels=["Age"]))


def test_what_describes_the_other_axis_is_not_taken_for_counts(saved):
    with pytest.raises(ValueError, match=r"'GC50'.* may describe the features"):
        cellpipes.open(saved(TABLE.T.assign(GC50=[40, 41, 50, 38]).to_csv()))
    path = saved((both := TABLE.assign(cluster=[2, 0, 2])).T.to_csv())
    with pytest.raises(ValueError, match=r"rows 'cluster' .* describe the cells"):
        cellpipes.open(path)
    assert_holds(cellpipes.open(CSV(path, labels=[])), both)


def test_cells_and_genes_that_are_named_like_labels_are_kept(saved):
    table = TABLE.set_axis(["MAX", "MAX.1", "Max.2", "NA"], axis=1)
    assert_holds(cellpipes.open(saved(table.to_csv())), table)
    table = pd.concat(
        [TABLE.add_prefix(sample, axis=0) for sample in ("total_", "Leiden_", "T_", "B_", "NK_")]
    )
    assert_holds(cellpipes.open(saved(table.T.to_csv())), table)


def test_an_unclear_axis_must_be_named(saved):
    table = TABLE.set_axis(["a1", "a2", "a3"])
    with pytest.raises(ValueError, match=r"unclear whether the rows.*formats.CSV\('counts.txt', rows="):
        cellpipes.open(path := saved(table.to_csv()))
    assert_holds(cellpipes.open(CSV(path, rows="cells")), table)
    assert_holds(cellpipes.open(CSV(path, rows="features")), table.T)
    assert len(cellpipes.open([CSV(path, rows="cells"), CSV(path, rows="cells")])) == 6
    assert_holds(
        cellpipes.open(CSV(saved(table.to_csv(index=False)), rows="cells")), table.set_axis(range(3))
    )
    with pytest.raises(ValueError, match="rows= must be"):
        CSV(path, rows="genes")


@pytest.mark.parametrize(
    "columns",
    [
        ["in_tissue", "array_row", "array_col", "pxl_row_in_fullres"],
        ["x_centroid", "transcript_counts", "cell_area", "nucleus_area"],
        ["nCount_RNA", "RNA_snn_res.0.5", "RNA_snn_res.1", "S1"],
        ["Area", "Mean.CD45", "Max.CD45", "Mean.CD3"],
        ["PC_1", "PC_2", "PC_3", "PC_4"],
        ["Treated", "Dose", "Day", "HTO1"],
        [0, 1, 2, 3],
    ],
)
def test_a_table_of_labels_is_not_taken_for_counts(saved, columns):
    with pytest.raises(ValueError, match=r"labels or scores, which cells\.join"):
        cellpipes.open(saved(TABLE.set_axis(columns, axis=1).to_csv(index_label="barcode")))


def test_signed_values_open_only_when_asked(saved):
    with pytest.raises(ValueError, match="labels or scores"):
        cellpipes.open(path := saved((TABLE - 0.5).to_csv()))
    assert_holds(cellpipes.open(CSV(path)), TABLE - 0.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (CLEAN.replace("1200", bad), "Line 4 .* column 'CD3E'")
            for bad in ("", "NA", "nan", '"1,200"', "x")
        ),
        (CLEAN.replace(",", ";").replace("1200", "1.200"), "Line 4 .* '1.200'"),
        (CLEAN[:-3], "Line 4 .* 4 fields"),
        (CLEAN.replace("1200", "1,200"), "Line 4 .* 6 fields"),
        (CLEAN.replace("1200", '"1200'), "Line 4"),
        (CLEAN + "Total,1200,3,2,1\n", "named 'Total'"),
        (CLEAN.replace("Actb", "Actß").encode("cp1252"), "not UTF-8"),
        (CLEAN.replace("Actb", ""), "Column 3 .* no name"),
        (TABLE.assign(**{"": CELLS}).to_csv(index=False), "Column 5 .* no name"),
        (CLEAN.partition("\n")[2], "with a header"),
        (TABLE.set_axis([7, 8, 9]).to_csv(index_label="object"), "'object'.* ids or counts"),
        (TABLE.set_axis([7, 8, 9]).assign(kind="T").to_csv(index_label="object"), "'object'.* ids or counts"),
    ],
    ids=range(16),
)
def test_a_bad_table_is_refused_with_the_cause(saved, content, message):
    with pytest.raises(ValueError, match=message):
        cellpipes.open(CSV(saved(content), rows="cells"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A table of several pieces, of which only the last has a fraction."""
    values = (np.random.default_rng(0).random((2000, 4000)) < 0.002).astype(np.uint8)
    text = np.full((2000, 8000), ord(","), np.uint8)
    text[:, 1::2] = values + ord("0")
    genes, names = [f"G{i}" for i in range(2000)], [f"cell{i}" for i in range(4000)]
    lines = [gene + row.tobytes().decode() for gene, row in zip(genes, text, strict=True)]
    path = tmp_path_factory.mktemp("large") / "counts.csv"
    path.write_text("\n".join([",".join(["gene", *names]), *lines]) + ".5\n")
    table = pd.DataFrame(values.T, names, genes, dtype=np.float32)
    table.iloc[-1, -1] += 0.5
    return path, table


def test_memory_follows_the_values_that_are_not_zero(large, saved):
    cellpipes.open(saved((TABLE / 2).to_csv()))  # Loads the kernels.
    tracemalloc.start()
    try:
        cells = cellpipes.open(large[0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_holds(cells, large[1])
    assert peak < large[1].size * 8 * 0.6


def test_inspect_and_repack_past_the_limit(large, tmp_path, monkeypatch, capsys):
    path, table = large
    monkeypatch.setenv("CELLPIPES_CONVERT_LIMIT", "1000")
    with pytest.raises(ValueError, match="cellpipes repack"):
        cellpipes.open(path)
    assert main(["inspect", str(path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["matrices"]["X"]
    assert (found["shape"], found["stored_values"]) == ([4000, 2000], np.count_nonzero(table))
    assert found["needs_repack"]
    assert main(["repack", str(path), str(tmp_path / "out.h5ad")]) == 0
    written = anndata.read_h5ad(tmp_path / "out.h5ad").to_df()
    np.testing.assert_array_equal(written.loc[table.index, table.columns], table)


@pytest.mark.parametrize(
    ("name", "options", "transposed"),
    [
        ("bd_rhapsody/Combined_S1Subset_DBEC_MolsPerCell.csv", {"comment": "#"}, False),
        ("geo_dense/immune_control_expression_matrix.txt", {"sep": "\t"}, True),
        ("geo_dense/GSE100866_CBMC_8K_13AB_10X-RNA_umi.csv.gz", {}, True),
        ("scp/dense_matrix_19_genes_1000_cells.txt", {}, True),
    ],
)
def test_public_tables(shared_samples, name, options, transposed):
    table = pd.read_csv(shared_samples / name, index_col=0, **options)
    assert_holds(cellpipes.open(shared_samples / name), table.T if transposed else table)


def test_public_tables_of_labels(shared_samples):
    for name in (
        "xenium/cells.csv.gz",
        "scp/metadata_example.txt",
        "visium_v1/spatial/tissue_positions_list.csv",
    ):
        with pytest.raises(ValueError, match="not in a known format"):
            cellpipes.open(shared_samples / name)
    folder = shared_samples / "bd_rhapsody"
    cells = cellpipes.open(folder / "Combined_S1Subset_DBEC_MolsPerCell.csv")
    tags = pd.read_csv(folder / "S1Subset_Sample_Tag_Calls.csv", comment="#")["Sample_Tag"]
    assert cells.join(folder / "S1Subset_Sample_Tag_Calls.csv").obs["Sample_Tag"].tolist() == tags.tolist()
