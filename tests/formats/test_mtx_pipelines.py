"""Matrix Market folders, named and laid out as each pipeline writes them."""

import gzip
import io
import json
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import cellpipes
from cellpipes._cli import main
from cellpipes.formats import MatrixMarket
from tests.formats import sources

CELLS, GENES = [f"b{i}" for i in range(9)], [f"G{j}" for j in range(6)]
FEATURES = [f"ID{j}\tG{j}\tGene Expression" for j in range(6)]


def counts(seed=0, shape=(9, 6)):
    return np.random.default_rng(seed).poisson(0.9, shape)


def write(folder, files):
    """Write arrays as Matrix Market text, and lists as lines."""
    for name, content in files.items():
        stream = io.BytesIO()
        if isinstance(content, np.ndarray):
            scipy.io.mmwrite(stream, sp.coo_array(content), symmetry="general")
        else:
            stream.write("".join(f"{line}\n" for line in content).encode())
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(stream.getvalue()))
    return folder


def values(cells, key="rna"):
    batches = list(cells.shuffle(seed=0).batch(4).densify())
    return cells.collect([batch[key] for batch in batches], [batch["index"] for batch in batches])


def kallisto(x, stem="cells_x_genes"):
    return {f"{stem}.mtx": x, f"{stem}.barcodes.txt": CELLS[: len(x)], f"{stem}.genes.txt": GENES}


def alevin(x, columns=GENES):
    rows = CELLS[: len(x)]
    return {
        "alevin/quants_mat.mtx": x,
        "alevin/quants_mat_rows.txt": rows,
        "alevin/quants_mat_cols.txt": columns,
    }


def parse(x, start="", matrix="count_matrix.mtx"):
    return {
        start + matrix: x,
        f"{start}all_genes.csv": ["gene_id,gene_name,genome", *(f"ID{j},G{j},hg38" for j in range(6))],
        f"{start}cell_metadata.csv": ["bc_wells,sample,tscp_count", *(f"b{i},NA,{i}" for i in range(len(x)))],
    }


def geo(x, matrix, barcodes, features):
    return {matrix: x, barcodes: CELLS, features: FEATURES}


X = counts()
FOLDERS = {
    "kallisto": kallisto(X),
    "bustools": kallisto(X, "output"),
    "alevin-fry": alevin(X),
    "Parse": parse(X),
    "Parse on GEO": parse(X, "GSM1_a_", "DGE.mtx.gz"),
    "sample last": geo(X.T, "GSM1_matrix_a.mtx.gz", "GSM1_barcodes_a.tsv.gz", "GSM1_features_a.tsv.gz"),
    "counts": geo(X.T, "GSM1_a_counts.mtx.gz", "GSM1_a_barcodes.txt.gz", "GSM1_a_genes.txt.gz"),
    "longer name": geo(X.T, "GSM1_a_umi_raw.mtx", "GSM1_a_barcodes.tsv", "GSM1_a_genes.tsv"),
    "series": geo(X.T, "GSM1_a_matrix.mtx.gz", "GSM1_a_barcodes.tsv.gz", "GSE9_features.tsv.gz"),
    "saved as text": geo(X.T, "GSM1_a_matrix.mtx.txt.gz", "GSM1_a_barcodes.txt.gz", "GSM1_a_genes.txt.gz"),
    "text named like a list": geo(X.T, "a_barcodes.mtx.txt", "a_barcodes.txt", "a_genes.txt"),
    "beside a note": geo(X.T, "matrix.mtx", "barcodes.tsv", "features.tsv") | {"about.mtx.txt": ["Counts"]},
    "from scipy": geo(X, "matrix.mtx", "barcodes.tsv", "features.tsv"),
}


@pytest.mark.parametrize("pipeline", FOLDERS)
def test_a_folder_and_its_matrix_open(tmp_path, pipeline):
    write(tmp_path, FOLDERS[pipeline])
    for path in (tmp_path, tmp_path / next(iter(FOLDERS[pipeline]))):
        cells = cellpipes.open(path)
        np.testing.assert_array_equal(values(cells), X)
        assert (list(cells.obs.index), list(cells.var["rna"].index)) == (CELLS, GENES)


@pytest.mark.parametrize("layout", [kallisto, alevin, parse])
def test_a_square_matrix_lies_as_its_pipeline_writes(tmp_path, layout):
    np.testing.assert_array_equal(values(cellpipes.open(write(tmp_path, layout(X[:6])))), X[:6])


def test_a_square_matrix_of_no_known_pipeline_needs_its_rows_named(tmp_path):
    write(tmp_path, kallisto(X[:6], "mine"))
    with pytest.raises(ValueError, match=r"is square.*MatrixMarket\('mine.mtx', rows=\"cells\"\)"):
        cellpipes.open(tmp_path)
    for rows, expected in {"cells": X[:6], "features": X[:6].T}.items():
        cells = cellpipes.open(MatrixMarket(tmp_path / "mine.mtx", rows=rows))
        np.testing.assert_array_equal(values(cells), expected)


def test_a_square_matrix_with_cell_rangers_lists_is_refused_unless_it_is_stamped(tmp_path):
    write(tmp_path, {"matrix.mtx": X[:6], "barcodes.tsv": CELLS[:6], "features.tsv": FEATURES})
    with pytest.raises(ValueError, match=r'is square.*rows="cells".*rows="features"'):
        cellpipes.open(tmp_path)
    matrix = tmp_path / "matrix.mtx"
    matrix.write_text(matrix.read_text().replace("\n", '\n%metadata_json: {"format_version": 2}\n', 1))
    np.testing.assert_array_equal(values(cellpipes.open(tmp_path)), X[:6].T)


def test_parse_gives_its_columns(tmp_path):
    cells = cellpipes.open(write(tmp_path, parse(X)), obs=["sample", "tscp_count"])
    assert (list(cells.categories["sample"]), cells.obs["tscp_count"].tolist()) == (["NA"], list(range(9)))
    assert cells.var["rna"].iloc[1].to_dict() == {"gene_ids": "ID1", "genome": "hg38"}


@pytest.mark.parametrize("separator", [",", ", ", "\t", ";"])
def test_parses_table_as_r_saves_it_again(tmp_path, separator):
    rows = [("bc_wells", "sample", "region", "pct"), ("b0", "01", "NA", "NA")]
    rows += [(f"b{i}", "02", "EU", f"{i}.5") for i in range(1, 9)]
    write(tmp_path, parse(X) | {"cell_metadata.csv": map(separator.join, rows)})
    cells = cellpipes.open(tmp_path, obs=["sample", "region", "pct"])
    np.testing.assert_array_equal(cells.fetch([0, 1, 8])["pct"], [np.nan, 1.5, 8.5])
    assert [list(cells.categories[key]) for key in ("sample", "region")] == [["01", "02"], ["EU", "NA"]]


def test_parses_table_with_decimal_commas(tmp_path):
    rows = [
        "bc_wells;site;pct;dose;kept",
        "b0;1,2;0,25;NA;",
        *(f"b{i};a,b;{i},5;0,{i};True" for i in range(1, 9)),
    ]
    obs = cellpipes.open(write(tmp_path, parse(X) | {"cell_metadata.csv": rows})).obs
    np.testing.assert_array_equal(obs["pct"][:3], [0.25, 1.5, 2.5])
    np.testing.assert_array_equal(obs["dose"][:3], [np.nan, 0.1, 0.2])
    assert obs["site"][:2].tolist() == ["1,2", "a,b"]


def test_a_point_that_may_mark_thousands_in_parses_table_raises(tmp_path):
    rows = ["bc_wells;tscp_count", "b0;987", *(f"b{i};{i}.234" for i in range(1, 9))]
    with pytest.raises(ValueError, match=r"'tscp_count'.*'1.234' between semicolons"):
        cellpipes.open(write(tmp_path, parse(X) | {"cell_metadata.csv": rows}))


def test_a_sample_named_all_keeps_its_feature_types(tmp_path):
    files = geo(X.T, "GSM1_all_matrix.mtx", "GSM1_all_barcodes.tsv", "GSM1_all_genes.tsv")
    files["GSM1_all_genes.tsv"] = [*FEATURES[:5], "CD3\tCD3\tAntibody Capture"]
    cells = cellpipes.open(write(tmp_path, files))
    np.testing.assert_array_equal(values(cells), X[:, :5])
    np.testing.assert_array_equal(values(cells, "prot"), X[:, 5:])


def test_shuffle_resume_stack_cache_and_statistics(tmp_path):
    x = np.random.default_rng(0).poisson(np.arange(1, 41) / 8, (60, 40))
    data = ad.AnnData(x.astype(np.float32))
    files = {"a.mtx": x, "a.barcodes.txt": data.obs_names, "a.genes.txt": data.var_names}
    folder = write(tmp_path / "a", files)
    sources.check_shuffle_and_resume(folder, "rna", data)
    sources.check_stack_with_h5ad(folder, "rna", data, tmp_path)
    sources.check_cache(folder, "rna", data, tmp_path / "cache")
    sources.check_statistics(folder, "rna", data)


@pytest.mark.parametrize("pipeline", ["kallisto", "Parse", "Cell Ranger"])
def test_a_server_that_forbids_what_it_lacks(tmp_path, web, pipeline):
    files = FOLDERS.get(pipeline) or geo(X.T, "matrix.mtx.gz", "barcodes.tsv.gz", "features.tsv.gz")
    write(tmp_path, files)
    web.intercept = lambda request: None if Path(request.translate_path(request.path)).is_file() else (403,)
    np.testing.assert_array_equal(values(cellpipes.open(web.url(tmp_path / next(iter(files))))), X)


def test_anyone_elses_metadata_is_not_taken_for_barcodes(tmp_path):
    write(tmp_path, parse(X) | {"cell_metadata.csv": ["cell,kind", *(f"{cell},T" for cell in CELLS)]})
    with pytest.raises(ValueError, match="not Parse's list of cells"):
        cellpipes.open(tmp_path)


def test_kallisto_genes_get_their_names(tmp_path):
    write(tmp_path, kallisto(X) | {"cells_x_genes.genes.names.txt": ["A", "", "C", "D", "E", ""]})
    var = cellpipes.open(tmp_path).var["rna"]
    assert (list(var.index), list(var["gene_ids"])) == (["A", "G1", "C", "D", "E", "G5"], GENES)


def test_kallisto_layers_have_no_default(tmp_path):
    layers = {"mature": counts(1), "nascent": counts(2), "total": counts(3)}
    files = kallisto(X) | {f"cells_x_genes.{name}.mtx": x for name, x in layers.items()}
    del files["cells_x_genes.mtx"]
    with pytest.raises(KeyError, match=r"no X.*'layers/mature', 'layers/nascent', 'layers/total'"):
        cellpipes.open(write(tmp_path, files))
    cells = cellpipes.open(tmp_path, matrices={name: f"layers/{name}" for name in layers})
    for name, x in layers.items():
        np.testing.assert_array_equal(values(cells, name), x)


def test_kallisto_velocity_matrices_are_paired_by_their_own_barcodes(tmp_path):
    files = (
        kallisto(X, "spliced") | kallisto(X[:4], "unspliced") | {"unspliced.barcodes.txt": CELLS[:4][::-1]}
    )
    cells = cellpipes.open(write(tmp_path, files))
    np.testing.assert_array_equal(values(cells, "spliced"), X)
    np.testing.assert_array_equal(values(cells, "unspliced"), np.vstack([X[:4][::-1], 0 * X[4:]]))


@pytest.mark.parametrize("ends", [("", "-U", "-A"), ("",)], ids=["today", "early"])
def test_alevin_fry_usa_mode(tmp_path, ends):
    s, u, a = counts(1), counts(2), counts(3)
    write(tmp_path, alevin(np.hstack([s, u, a]), [gene + end for end in ends for gene in GENES]))
    cells = cellpipes.open(tmp_path, matrices={"rna": "X", "u": "layers/unspliced"})
    assert list(cells.var["rna"].index) == GENES
    for each in (cells, cells.cache()):
        np.testing.assert_array_equal(values(each), s + a)
        np.testing.assert_array_equal(values(each, "u"), u)
    np.testing.assert_array_equal(cells.qc("rna")["n_genes_by_counts"], (s + a > 0).sum(1))
    assert main(["repack", str(tmp_path), str(tmp_path / "out.h5ad")]) == 0
    written = ad.read_h5ad(tmp_path / "out.h5ad")
    np.testing.assert_array_equal(written.X.toarray(), s + a)
    np.testing.assert_array_equal(written.layers["ambiguous"].toarray(), a)


def test_starsolo_multi_mappers_are_layers(tmp_path, capsys):
    em = X + 0.25
    write(tmp_path, geo(X.T, "matrix.mtx", "barcodes.tsv", "features.tsv") | {"UniqueAndMult-EM.mtx": em.T})
    cells = cellpipes.open(tmp_path, matrices={"rna": "X", "em": "layers/UniqueAndMult-EM"})
    np.testing.assert_array_equal(values(cells), X)
    np.testing.assert_array_equal(values(cells, "em"), em)
    np.testing.assert_array_equal(values(cellpipes.open(tmp_path / "UniqueAndMult-EM.mtx")), em)
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)["matrices"]) == ["rna/X", "rna/layers/UniqueAndMult-EM"]


def test_starsolo_velocyto(tmp_path):
    layers = {"spliced": counts(1), "unspliced": counts(2), "ambiguous": counts(3)}
    write(tmp_path, {"barcodes.tsv": CELLS, "features.tsv": FEATURES, "genes.tsv": FEATURES})
    write(tmp_path, {f"{name}.mtx": x.T for name, x in layers.items()})
    np.testing.assert_array_equal(values(cellpipes.open(tmp_path)), layers["spliced"])
    for name, x in layers.items():
        np.testing.assert_array_equal(values(cellpipes.open(tmp_path / f"{name}.mtx")), x)
        np.testing.assert_array_equal(values(cellpipes.open(tmp_path, matrices={"rna": f"layers/{name}"})), x)


def test_real_velocyto_folder(shared_data):
    folder = shared_data / "starsolo" / "Velocyto" / "filtered"
    cells = cellpipes.open(folder, matrices={"rna": "layers/unspliced"})
    np.testing.assert_array_equal(values(cells), scipy.io.mmread(folder / "unspliced.mtx").toarray().T)
    assert list(cells.obs.index) == (folder / "barcodes.tsv").read_text().split()


def test_motifs(tmp_path):
    motifs = [f"G{j}_HUMAN.MA000{j}.1\tG{j}" for j in range(6)]
    cells = cellpipes.open(
        write(tmp_path, {"matrix.mtx.gz": X.T, "barcodes.tsv.gz": CELLS, "motifs.tsv": motifs})
    )
    np.testing.assert_array_equal(values(cells, "Motifs"), X)
    assert list(cells.var["Motifs"].index) == GENES


def series(tmp_path, **more):
    files = {f"GSM{n}_matrix.mtx": counts(n).T for n in (1, 2)} | {
        f"GSM{n}_barcodes.tsv": CELLS for n in (1, 2)
    }
    return write(tmp_path, files | {f"{name}.tsv": lines for name, lines in more.items()})


def test_a_series_stacks_and_resumes(tmp_path):
    series(tmp_path, GSE9_features=FEATURES)
    cells = cellpipes.open(sorted(tmp_path.glob("*.mtx")))
    np.testing.assert_array_equal(values(cells), np.vstack([counts(1), counts(2)]))
    pipe = cells.shuffle(seed=1).batch(4)
    with pipe.loader() as first, pipe.loader() as second:
        batches = iter(first)
        next(batches)
        second.load_state_dict(first.state_dict())
        assert [each["index"].tolist() for each in second] == [each["index"].tolist() for each in batches]


def test_two_lists_for_a_series_are_not_chosen_between(tmp_path):
    series(tmp_path, GSE9_human_features=FEATURES, GSE9_mouse_features=FEATURES[::-1])
    with pytest.raises(ValueError, match=r"unclear which features.*human.*mouse.*features=PATH"):
        cellpipes.open(tmp_path / "GSM1_matrix.mtx")
    told = MatrixMarket(tmp_path / "GSM1_matrix.mtx", features=tmp_path / "GSE9_mouse_features.tsv")
    assert list(cellpipes.open(told).var["rna"].index) == GENES[::-1]


def test_another_samples_lists_are_not_borrowed(tmp_path):
    series(tmp_path, GSM1_features=FEATURES)
    with pytest.raises(FileNotFoundError, match=r"no GSM2_features.tsv.*features=PATH"):
        cellpipes.open(tmp_path / "GSM2_matrix.mtx")
    write(tmp_path, {"GSM1_b_matrix.mtx": X.T})
    with pytest.raises(FileNotFoundError, match=r"no GSM1_b_barcodes.tsv"):
        cellpipes.open(tmp_path / "GSM1_b_matrix.mtx")


@pytest.mark.parametrize(
    "others",
    [["a_genes.tsv", "a_umi_raw.mtx"], ["a_genes.tsv", "a_barcodes.tsv"], ["GSM1_genes.tsv"]],
    ids=["a longer name", "no matrix", "an accession"],
)
def test_features_are_not_borrowed_from_a_sample_that_is_named_loosely_or_incomplete(tmp_path, others):
    write(tmp_path, {"GSM2_matrix.mtx": X.T, "GSM2_barcodes.tsv": CELLS} | dict.fromkeys(others, FEATURES))
    with pytest.raises(FileNotFoundError, match=r"no GSM2_features.tsv"):
        cellpipes.open(tmp_path / "GSM2_matrix.mtx")


def test_the_advised_glob_takes_each_sample_once(tmp_path):
    write(series(tmp_path, GSE9_features=FEATURES), {"GSM1_matrix.mtx.gz": counts(1).T})
    with pytest.raises(ValueError, match="several matrices") as raised:
        cellpipes.open(tmp_path)
    advised = str(raised.value).split("'")[-2]
    np.testing.assert_array_equal(values(cellpipes.open(advised)), np.vstack([counts(1), counts(2)]))
    write(tmp_path, {"GSM1_unspliced.mtx": X.T})
    with pytest.raises(ValueError, match=r"stack them with a list\.$"):
        cellpipes.open(tmp_path)


def test_lists_that_fit_neither_way_are_named(tmp_path):
    write(tmp_path, kallisto(X) | {"cells_x_genes.barcodes.txt": CELLS[:7]})
    with pytest.raises(ValueError, match=r"shape \(9, 6\).*barcodes.txt lists 7 cells.*lists 6 features"):
        cellpipes.open(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.rds", b"BZh91AY&SY"),
        ("a.RDS.gz", gzip.compress(b"any")),
        ("download", gzip.compress(b"X\n\0\0\0\3")),
    ],
    ids=["bzip2", "gzipped twice", "no ending"],
)
def test_an_r_object_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=r"R object.*Seurat.*write_h5ad"):
        cellpipes.open(tmp_path / name)


def test_an_h5seurat_file_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5seurat", "w") as file:
        file.create_group("assays/RNA")
        file["cell.names"] = CELLS
    with pytest.raises(ValueError, match=r"is a Seurat h5Seurat file.*SeuratDisk::Convert"):
        cellpipes.open(tmp_path / "a.h5seurat")


def test_starsolo_calls_its_real_numbers_float(tmp_path):
    lists = {"barcodes.tsv": CELLS, "features.tsv": FEATURES}
    write(tmp_path, {"matrix.mtx": counts().T, "UniqueAndMult-EM.mtx": counts(1).T / 4, **lists})
    file = tmp_path / "UniqueAndMult-EM.mtx"
    file.write_text(file.read_text().replace(" real ", " float "))
    cells = cellpipes.open(tmp_path, matrices={"rna": "layers/UniqueAndMult-EM"})
    np.testing.assert_array_equal(cells.fetch(range(9))["rna"].to_dense(), counts(1) / 4)


@pytest.mark.parametrize("stored", [counts(), counts().T], ids=["by cell", "by feature"])
def test_cells_with_no_list_of_barcodes_are_numbered(tmp_path, stored):
    write(tmp_path, {"matrix.mtx": stored, "genes.tsv": GENES})
    with pytest.raises(FileNotFoundError, match=r"no barcodes\.tsv.*leave barcodes= out"):
        cellpipes.open(tmp_path)
    cells = cellpipes.open(MatrixMarket(tmp_path / "matrix.mtx"), matrices={"X": "X"})
    assert (cells.obs.index.tolist(), cells.var["X"].index.tolist()) == (list("012345678"), GENES)
    np.testing.assert_array_equal(cells.fetch(range(9))["X"].to_dense(), counts())


def test_with_no_barcodes_a_heading_cannot_turn_the_matrix(tmp_path):
    write(tmp_path, {"matrix.mtx": counts(shape=(7, 6)), "genes.tsv": ["gene", *GENES]})
    with pytest.raises(ValueError, match="nearly square"):
        cellpipes.open(MatrixMarket(tmp_path / "matrix.mtx"))
    assert len(cellpipes.open(MatrixMarket(tmp_path / "matrix.mtx", rows="cells"))) == 7
