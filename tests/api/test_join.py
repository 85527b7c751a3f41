"""`Cells.join`: keys, types and files as people save them."""

import gzip
import re
import sys

import anndata
import numpy as np
import pandas as pd
import pytest
import torch

import cellpipes

pytestmark = pytest.mark.filterwarnings("ignore:Observation names are not unique")

BARCODES = ["AAC-1", "CCG-1", "GGT-1"]
CLEAN = "barcode,type,score,n\nGGT-1,T,2.5,30\nAAC-1,naïve B,0.5,10\nCCG-1,None,1.5,20\n"
ROWS = CLEAN.partition("\n")[2]
EXPECTED = {"type": ["naïve B", "None", "T"], "score": [0.5, 1.5, 2.5], "n": [10, 20, 30]}


def data(barcodes=BARCODES, **obs):
    return anndata.AnnData(np.ones((len(barcodes), 2), np.float32), obs=pd.DataFrame(obs, index=barcodes))


def cells_of(barcodes=BARCODES, **obs):
    return cellpipes.open(data(barcodes, **obs))


@pytest.fixture
def saved(tmp_path):
    def save(content, name="labels.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


SAME_TABLE = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "Excel UTF-8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows code page": CLEAN.encode("cp1252"),
    "gzipped": gzip.compress(CLEAN.encode()),
    "unnamed index": CLEAN.removeprefix("barcode"),
    "short header": CLEAN.removeprefix("barcode,").replace(",", "\t"),
    "usual name": CLEAN.replace("barcode", "Cell ID"),
    "any name": CLEAN.replace("barcode", "droplet"),
    "row numbers": '"","barcode","type","score","n"\n'
    + "".join(f'"{number}",{row}\n' for number, row in enumerate(ROWS.splitlines(), 1)),
    "empty rows": "\n,,,\n" + CLEAN.replace("\n", "\n,,,\n \n"),
    "wide empty row": CLEAN.replace("\n", "\n,,,,,,\n", 1),
    "empty column": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "no suffix": CLEAN.replace("-1", ""),
    "title": "My labels\n" + CLEAN,
    "title from Excel": "My labels,,,\n,,,\n" + CLEAN,
    "title with commas": 'Labels, "final" ones, by hand\n' + CLEAN.replace(",", "\t"),
    "title, short header": "My labels\n" + CLEAN.removeprefix("barcode,"),
    "details": "Exported,2024-01-01\nBy,a script,version 2\n\n" + CLEAN.replace("barcode", "droplet"),
    "groups above the header": ",labels,numbers,\n" + CLEAN,
    "comments": '####\n## a, b, c, d\n# 5" of, "rain\n####\n' + CLEAN,
    "header as a comment": "# labels\n# " + CLEAN,
    "numbered under #": "#,barcode,type,score,n\n" + "".join(f"1,{row}\n" for row in ROWS.splitlines()),
    "sep=": "sep=|\n" + CLEAN.replace(",", "|"),
    "types": CLEAN.replace("barcode", "NAME").replace("\n", "\nTYPE,group,numeric,numeric\n", 1),
    "units": CLEAN.replace("\n", "\n,name,µm,reads\n", 1),
    "total": CLEAN + "Total,3 types,4.5,60.0\n",
    "no-break space": CLEAN.replace(" ", "\N{NO-BREAK SPACE}") + "TTA-1,naïve B,1,1\n",
    "separate accents": CLEAN.replace("ï", "i\N{COMBINING DIAERESIS}") + "TTA-1,naïve B,1,1\n",
    "bytes": re.sub(r"(\w+-1|None)", r"b'\1'", CLEAN),
    "write.table": '"type" "score" "n"\n"GGT-1" "T" 2.5 30\n'
    '"AAC-1" "naïve B" 0.5 10\n"CCG-1" "None" 1.5 20\n',
    "more cells": CLEAN + "TTA-1,T,3.5,40\n",
}


@pytest.mark.parametrize("content", SAME_TABLE.values(), ids=SAME_TABLE)
def test_a_table_is_read_however_it_was_saved(saved, content):
    cells = cells_of().join(saved(content))
    assert cells.obs.to_dict("list") == EXPECTED
    assert list(cells.categories["type"]) == ["None", "T", "naïve B"]
    batch = cells.fetch([2, 0])
    assert cells.labels("type", batch["type"]).tolist() == ["T", "naïve B"]
    assert (batch["n"].dtype, batch["score"].dtype) == (torch.int64, torch.float32)


@pytest.mark.parametrize(("separator", "title"), [("\t", "size, µm"), (";", "size, µm"), (",", "a;b")])
def test_a_title_may_hold_another_separator(saved, separator, title):
    path = saved(CLEAN.replace(",", separator).replace("score", title))
    assert cells_of().join(path).obs[title].tolist() == EXPECTED["score"]


def test_one_column_from_r_has_a_header_with_no_separator(saved):
    path = saved('"type"\n"GGT-1"\t"T"\n"CCG-1"\t"T, naive"\n"AAC-1"\t"B"\n')
    assert cells_of().join(path).obs.to_dict("list") == {"type": ["B", "T, naive", "T"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ROWS, "'GGT-1'.* so it is not a header"),
        ("AAC-1,B\n", "has no rows"),
        ("GGT-1,T\nAAC-1,B\n", "'GGT-1', so it is not a header"),
        ("TTA-1,0,16\nAAC-1,1,102\nCCG-1,1,43\nGGT-1,1,19\n", "'TTA-1', '0', '16', is like those below"),
        ("AAACAACG-1,NK\nAAACAAGT-1,T\nAAC-1,B\n", "so it is not a header"),
        ("# tags\nTTA-1,T\nAAC-1,T\nCCG-1,B\n", "so it is not a header"),
        ("Made by,me\nbarcode,type\nAAC-1,B\n", "looks like a header"),
        ("barcode type n\nAAC-1 B 1\nCCG-1  2\nGGT-1 T 3\n", "more fields in some rows"),
        (CLEAN + "barcode,type,score,n\n", "looks like a header"),
        (CLEAN.replace("None", "T, naive"), "needs quotes"),
        (CLEAN.replace("None", '"T'), "Check its quotes"),
        (CLEAN.replace("None", '"T').replace(",T,", ',"T,'), "Check its quotes"),
        pytest.param(CLEAN + "x,T,1,1\n" * 2000 + "y,T, naive,1,1\n", "needs quotes", id="late"),
        (CLEAN.replace("0\n", "0,\n"), "an empty field more"),
        (CLEAN.replace("score", "n"), "Two columns .* 'n'"),
        (CLEAN + "AAC-1,T,1,1\n", "'AAC-1' repeats in"),
        (CLEAN.replace("-1", "_x"), "No cell matches.*'AAC-1'.*'GGT_x'"),
        ("barcode;n\nAAC-1;1.234\nCCG-1;987\nGGT-1;5\n", "'1.234'.*decimals or thousands"),
        ("barcode,type\n", "no rows"),
        ("", "is not text with commas"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(saved, content, message):
    with pytest.raises(ValueError, match=message):
        cells_of().join(saved(content))


def column_file(saved, fields):
    return saved("barcode\tv\n" + "".join(f"{b}\t{f}\n" for b, f in zip(BARCODES, fields, strict=True)))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["01", "1", "10"], ["01", "1", "10"]),
        (["1E5", "2E3", "3E1"], ["1E5", "2E3", "3E1"]),
        (["T", "F", ""], ["T", "F", None]),
        (["TRUE", "FALSE", "NA"], [True, False, None]),
        (["1", "NA", "9007199254740992"], [1, None, 9007199254740992]),
        (["1", "2", "9007199254740993"], [1, 2, 9007199254740993]),
        (["1e-05", "", "-Inf"], [1e-5, None, -np.inf]),
        (["", "", ""], [None, None, None]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*looks like numbers.*1E5")
def test_values_keep_their_meaning(saved, fields, expected):
    column = cells_of().join(column_file(saved, fields)).obs["v"]
    assert [None if pd.isna(value) else value for value in column] == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (["5%", "12%", "1 uM"], "kept as labels because of '5%'"),
        (["1.1", "1.10", "2"], "because of '1.1', '1.10'"),
        (["0.5", "1", "9007199254740993"], "kept as labels"),
    ],
)
def test_doubtful_values_stay_labels_with_a_warning(saved, fields, message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert cells_of().join(column_file(saved, fields)).obs["v"].tolist() == fields
    assert caught[0].filename == __file__


@pytest.mark.parametrize("fields", [["NA", "EU", "AS"], ["#N/A", "T", "B"], ['"NA"', '"EU"', "NA"]], ids=str)
def test_a_word_that_may_be_a_label_or_a_gap_is_refused(saved, fields):
    path = column_file(saved, fields)
    with pytest.raises(ValueError, match=r"a label or a missing value.*keep_default_na=False"):
        cells_of().join(path)
    assert cells_of().join(pd.read_csv(path, sep="\t")).fetch([0])["v"].item() == -1
    assert cells_of().join(pd.read_csv(path, sep="\t", keep_default_na=False)).obs["v"].notna().all()


@pytest.mark.parametrize("odd", ["None", "1,234.5", "\N{MINUS SIGN}1.25", "(1.25)", "#DIV/0!"])
def test_numbers_beside_a_field_that_is_none_do_not_become_codes(saved, odd):
    path = column_file(saved, [odd, "1", "2.5"])
    with pytest.raises(ValueError, match=r"may hold numbers or labels.*dtype=str"):
        cells_of().join(path)
    assert cells_of().join(pd.read_csv(path, sep="\t", dtype=str, na_filter=False)).obs["v"].iloc[0] == odd


def test_a_bare_na_among_the_quoted_labels_of_r_is_missing(saved):
    path = saved('"","type","n"\n"AAC-1",NA,1\n"CCG-1","T",NA\n"GGT-1","B",3\n')
    batch = cells_of().join(path).fetch([0, 1, 2])
    np.testing.assert_equal([batch["type"].tolist(), batch["n"].tolist()], [[-1, 1, 0], [1, np.nan, 3]])


def test_a_column_of_na_alone_is_missing(saved):
    assert cells_of().join(column_file(saved, ["NA"] * 3)).obs["v"].isna().all()


def test_parquet(tmp_path):
    pytest.importorskip("pyarrow")
    pd.DataFrame(EXPECTED, index=BARCODES)[::-1].to_parquet(tmp_path / "labels.parquet")
    assert cells_of().join(tmp_path / "labels.parquet").obs.to_dict("list") == EXPECTED


def test_parquet_without_pyarrow_gives_the_install_command(monkeypatch):
    cells = cells_of()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pyarrow", None)
        with pytest.raises(ImportError, match=r"pip install '\.\[parquet\]'"):
            cells.join("labels.parquet")


def test_frames_and_series_are_matched_and_left_unchanged():
    table = pd.DataFrame(EXPECTED, index=BARCODES)[::-1]
    before = table.copy()
    for given in (
        table,
        table.reset_index(),
        table.rename_axis("cell"),
        table.reset_index(names="Unnamed: 0"),
    ):
        assert cells_of(type=["old"] * 3).join(given).obs.to_dict("list") == EXPECTED
    assert cells_of(["CCG", "AAC"]).join(table["n"]).obs["n"].tolist() == [20, 10]
    assert cells_of().subset([1, 1, 0]).join(table).obs["n"].tolist() == [20, 20, 10]
    assert table.equals(before)
    with pytest.raises(ValueError, match="already have the key 'X'"):
        cells_of().join(table.rename(columns={"n": "X"}))
    with pytest.raises(ValueError, match="no barcodes"):
        cells_of(["0", "1", "2"]).join(pd.DataFrame({"cluster": [2, 0, 1]}))


def test_two_columns_of_barcodes_are_not_chosen_between():
    table = pd.DataFrame({"sender": BARCODES, "receiver": BARCODES[::-1], "n": [1, 2, 3]})
    with pytest.raises(ValueError, match="Both 'sender' and 'receiver'"):
        cells_of().join(table)
    assert cells_of().join(table, on={"barcode": "receiver"}).obs["n"].tolist() == [3, 2, 1]


def test_a_partial_match_warns_and_leaves_gaps():
    table = pd.DataFrame({"type": ["T", "B"], "n": [7, 8], "ok": [True, False]}, index=["GGT-1", "AAC-1"])
    with pytest.warns(UserWarning, match=r"2 of 3 cells \(66.6%\).*'CCG-1'") as caught:
        batch = cells_of().join(table).fetch([0, 1, 2])
    assert caught[0].filename == __file__
    assert batch["type"].tolist() == [0, -1, 1]
    np.testing.assert_array_equal(batch["n"], [8, np.nan, 7])
    np.testing.assert_array_equal(batch["ok"], [0, np.nan, 1])


def test_the_parts_of_a_split_get_the_same_codes(saved):
    parts = [cells_of().subset([row]).join(saved(CLEAN)) for row in range(3)]
    assert [part.fetch([0])["type"].item() for part in parts] == [2, 0, 1]


@pytest.mark.parametrize(
    ("own", "given"),
    [(["AAC-1", "AAC-2"], ["AAC"]), (["AAC"], ["AAC-1", "AAC-2"]), (["AAC-1", "CCG-2"], ["AAC", "CCG"])],
)
def test_suffixes_of_an_aggregated_run_are_not_guessed(own, given):
    with pytest.raises(ValueError, match=r"No cell matches.*other suffixes"):
        cells_of(own).subset([0]).join(pd.Series(1, given, name="n"))


def test_a_barcode_with_and_without_the_suffix_is_two_cells():
    with pytest.warns(UserWarning, match="both with it and without it"):
        cells = cells_of(["AAC", "AAC-1"]).join(pd.Series(1, ["AAC"], name="n"))
    assert cells.obs["n"].isna().tolist() == [False, True]


@pytest.mark.parametrize(
    ("own", "given"),
    [
        ([1, 2, 1], ["2", "01"]),
        (["1", "2", "1"], [2, 1]),
        (pd.Categorical([1, 2, 1]), [2.0, 1.0]),
        (["01", "1", "01"], ["1", "01"]),
        (np.float32([0.1, 0.2, 0.1]), [0.2, 0.1]),
        ([0.5, 1000, 0.5], ["1e+03", "0,5"]),
        ([2**60 + 1, 2**60, 2**60 + 1], [f"{2**60}.0", f"+{2**60 + 1}"]),
        ([True, False, True], ["FALSE", "TRUE"]),
    ],
)
def test_a_sample_sheet_matches_keys_of_another_type(own, given):
    cells, sheet = cells_of(donor=own), pd.DataFrame({"Donor": given, "age": [60, 30]})
    assert cells.join(sheet, on="donor").obs["age"].tolist() == [30, 60, 30]


@pytest.mark.parametrize(
    ("own", "content", "message"),
    [
        (1, 'key,n\n"1,000",5\n', "'1,000'.*decimals or thousands"),
        (1, "key;n\n1.000;5\n", "'1.000'.*decimals or thousands"),
        (1, "key\tn\n0,5\t4\n1.000\t5\n", "'1.000'.*decimals or thousands"),
        (11, "key,n\n1_1,5\n", "No cell matches"),
        (2**60, f"key,n\n{2**60 + 1}.0,5\n", "No cell matches"),
        (2.0**60, f"key,n\n{2**60},5\n", "too large to tell"),
    ],
)
def test_a_key_does_not_match_another_number(saved, own, content, message):
    with pytest.raises(ValueError, match=message):
        cells_of(key=[own] * 3).join(saved(content), on="key")


def test_a_comma_between_semicolons_marks_decimals_in_a_key(saved):
    cells = cells_of(key=[1.125, 1125, 1.125]).join(saved("key;n\n1,125;5\n1125;6\n"), on="key")
    assert cells.obs["n"].tolist() == [5, 6, 5]


@pytest.mark.filterwarnings("ignore:Only 2 of 3")
def test_large_ids_beside_a_gap_are_refused_or_kept_as_labels(saved):
    ids = pd.Series([2**60, 2**60 + 1], BARCODES[:2], name="clone")
    for table in (ids, column_file(saved, ["1", "NA", "9007199254740993"])):
        with pytest.raises(OverflowError, match="round its largest integers"):
            cells_of().join(table)
    cells = cells_of().join(ids.astype("category"))
    assert cells.labels("clone", cells.fetch([1, 0])["clone"]).tolist() == [2**60 + 1, 2**60]


def test_large_ids_beside_a_gap_in_parquet_are_exact(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pyarrow.table({"barcode": BARCODES, "clone": [2**60 + 1, 2**60 + 2, None]})
    parquet.write_table(table, tmp_path / "t.parquet")
    cells = cells_of(BARCODES[:2]).join(tmp_path / "t.parquet")
    assert cells.fetch([0, 1])["clone"].tolist() == [2**60 + 1, 2**60 + 2]


@pytest.mark.parametrize(
    ("content", "on"),
    [
        ("Cohort\nDonor,type\nb,T\na,B\n", "donor"),
        ("My labels\n,type\nGGT-1,T\nCCG-1,T\nAAC-1,B\n", None),
        ("My labels\ndroplet,type\nGGT-1,T\nCCG-1,T\nAAC-1,B\n", None),
        ("# by hand, twice\ndroplet,type\nGGT-1,T\nCCG-1,T\nAAC-1,B\n", None),
    ],
)
def test_a_title_above_two_columns_is_not_a_short_header(saved, content, on):
    cells = cells_of(donor=["a", "b", "b"]).join(saved(content), on=on)
    assert (list(cells.categories["type"]), cells.obs["type"].tolist()) == (["B", "T"], ["B", "T", "T"])


@pytest.mark.parametrize("header", ["barcode,type", "#barcode,type", "# a, b\nbarcode,type", "type"])
def test_barcodes_and_labels_may_start_with_a_hash(saved, header):
    cells = cells_of(["#1", "#2", "3"]).join(saved(f"{header}\n#2,#ff0000\n#1,# b\n3,c\n"))
    assert cells.obs.to_dict("list") == {"type": ["# b", "#ff0000", "c"]}


@pytest.mark.parametrize("first", ["", "barcode", "droplet"])
def test_columns_may_be_named_by_numbers(saved, first):
    cells = cells_of().join(saved(f"{first},0,1\nAAC-1,0,1\nCCG-1,2,3\nGGT-1,4,5\n"))
    assert cells.obs.to_dict("list") == {"0": [0, 2, 4], "1": [1, 3, 5]}


@pytest.mark.parametrize("first", [10**17, 3 * 10**18])
def test_long_ids_are_found_in_any_column(saved, first):
    table = pd.DataFrame({"fov": [7, 8, 9], "EntityID": [first + 2, first + 1, first]})
    cells = cells_of([str(first + number) for number in range(3)])
    for given in (table, saved(table.to_csv())):
        assert cells.join(given).obs.to_dict("list") == {"fov": [9, 8, 7]}


@pytest.mark.parametrize("dtype", [object, "category"])
def test_bytes_and_hidden_spaces_in_a_frame(dtype):
    columns = {"type": ["T cell", "T\xa0cell", "B"], "site": [b"gut", b"gut", b"lung"]}
    table = pd.DataFrame(columns, [barcode.encode() for barcode in BARCODES], dtype=dtype)
    cells = cells_of().join(table)
    assert cells.obs.to_dict("list") == {"type": ["T cell", "T cell", "B"], "site": ["gut", "gut", "lung"]}
    assert list(cells.categories["type"]) == ["B", "T cell"]


def test_a_label_in_use_keeps_its_hidden_space(saved):
    cells = cellpipes.open(data(type=["T\xa0cell", "B", "B"]), obs=["type"])
    joined = cells.join(saved("barcode,type\nAAC-1,B\nCCG-1,T cell\nGGT-1,T\xa0cell\n"))
    assert joined.fetch([0, 1, 2])["type"].tolist() == [0, 1, 1]


def test_a_missing_key_matches_nothing():
    sheet = pd.DataFrame({"donor": ["a", None], "age": [30, 60]})
    with pytest.warns(UserWarning, match="2 of 3"):
        cells = cells_of(donor=["a", None, "a"]).join(sheet, on="donor")
    assert cells.obs["age"].isna().tolist() == [False, True, False]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("atlas")
    paths = [folder / "run1" / "a.v2.h5ad", folder / "run2" / "b.h5ad", folder / "run3" / "b.h5ad"]
    for path, barcodes in zip(paths, (["AAC-1", "CCG-1"], ["AAC", "GGT"], ["AAC-1"]), strict=True):
        path.parent.mkdir()
        data(barcodes).write_h5ad(path)
    return paths


def atlas_table(first, second):
    return pd.DataFrame(
        {"file": [second, second, first, first], "barcode": ["GGT", "AAC", "CCG", "AAC"], "n": [4, 3, 2, 1]}
    )


def test_an_atlas_joins_on_any_spelling_of_its_files(files):
    cells = cellpipes.open(files[:2], source="file")
    for names in (
        files[:2],
        ("a.v2.h5ad", "b.h5ad"),
        ("a.v2", "b"),
        ("./run1/a.v2.h5ad", "run2\\b.h5ad"),
        ("run1", "run2"),
    ):
        joined = cells.join(atlas_table(*names), on=["file", "barcode"])
        assert joined.obs["n"].tolist() == [1, 2, 3, 4]
        assert joined.categories["file"].tolist() == [str(path) for path in files[:2]]


def test_an_atlas_refuses_what_is_unclear(files):
    cells = cellpipes.open(files, source="file")
    with pytest.raises(ValueError, match=r"'b' could be any of .*run2.*run3"):
        cells.subset([0, 2]).join(atlas_table("a.v2", "b"), on=["file", "barcode"])
    with pytest.raises(ValueError, match="No cell matches"):
        cells.join(atlas_table("other/a.v2.h5ad", "other/b.h5ad"), on=["file", "barcode"])
    with pytest.raises(ValueError, match=r"'AAC-1' repeats among the cells.*source="):
        cells.join(pd.Series(1, ["AAC-1"], name="n"))
    assert cells.join(pd.Series(range(5), cells.obs.index, name="n")).obs["n"].tolist() == list(range(5))


def test_items_take_labels_of_the_users_choice(files):
    cells = cellpipes.open(files[:2], source={"sample": ["y", "x"]})
    joined = cells.join(atlas_table("y", "x"), on={"sample": "file", "barcode": "barcode"})
    assert joined.obs["n"].tolist() == [1, 2, 3, 4]
    assert joined.fetch([0, 3])["sample"].tolist() == [0, 1]
    with pytest.raises(ValueError, match="needs 3 different labels"):
        cellpipes.open(files, source={"sample": ["y", "x"]})


@pytest.mark.parametrize("source", ["file", {"file": ["a", "b"]}])
def test_files_with_equal_barcodes_are_not_mixed_up(tmp_path, source):
    for name in "ab":
        data().write_h5ad(tmp_path / f"{name}.h5ad")
    cells = cellpipes.open([tmp_path / "a.h5ad", tmp_path / "b.h5ad"], source=source)
    table = pd.DataFrame({"file": list("bbbaaa"), "n": range(6)}, BARCODES * 2)
    with pytest.raises(ValueError, match="files in another order"):
        cells.join(table)
    assert cells.join(table, on=["file", "barcode"]).obs["n"].tolist() == [3, 4, 5, 0, 1, 2]
    assert cells.join(table.assign(file=list("aaabbb"))).obs["n"].tolist() == list(range(6))
    with pytest.raises(ValueError, match="rename_axis"):
        cells.join(pd.concat({"b": table[:3], "a": table[3:]})["n"], on=["file", "barcode"])
