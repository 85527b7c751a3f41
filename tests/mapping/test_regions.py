"""`cellpipes.regions`, and the forms in which regions are given."""

import gzip

import numpy as np
import pandas as pd
import pytest

from cellpipes import regions

NAMES = ["chr1:100-600", "chrX:100000-100500"]
TABLE = pd.DataFrame({"chrom": ["chr1", "chrX"], "start": [100, 100000], "end": [600, 100500]})


def places(table):
    return [f"{chrom}:{start}-{end}" for chrom, start, end in table[["chrom", "start", "end"]].to_numpy()]


@pytest.mark.parametrize(
    "text",
    [
        "# id=run\n# reference=GRCh38\nchr1\t100\t600\nchrX\t100000\t100500\n",
        'browser position chr1\ntrack name="a b"\r\nchr1 100  600\r\n\r\nchrX 1e+05 100500',
        "\ufeffChr,Start,End\nchr1,100,600\n,,\nchrX,100000,100500\n",
        "#chrom\tchromStart\tchromEnd\tname\nchr1\t100\t600\t.\nchrX\t100000\t100500\t.\n",
        '"chrom" "start" "end"\n"1" "chr1" 100 600\n"2" "chrX" 1e+05 100500\n',
        ",end,chrom,start\n0,600.0,chr1,100.0\n1,100500.0,chrX,100000.0\n",
        "chr1\t100\t600\t0.5\nchrX\t100000\t100500\t0.7\n",
        "chr1\t100\t600\nchrX\t100,000\t100,500\n",
        "sep=;\nchr1;100;600;\nchrX;100000;100500;\n",
        "chr1:100-600\nchrX:100000-100500\n",
        "My peaks,,\n,,\nchrom,start,end\nchr1,100,600\nchrX,100000,100500\nTotal,100100,101100\n",
        "track name=a\nchr1\t100\t600\ntrack name=b\n# more\nchrX\t100000\t100500\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "a.bed").write_bytes(text.encode())
    (tmp_path / "a.bed.gz").write_bytes(gzip.compress(text.encode()))
    for name in ("a.bed", "a.bed.gz"):
        found = regions.read(tmp_path / name)
        assert list(found.index) == places(found) == NAMES
        assert found["start"].dtype == np.int64


def test_the_commas_of_a_name_are_no_separators(tmp_path):
    (tmp_path / "a.txt").write_text("chr1:100-600\nchrX:100,000-100,500\n")
    assert places(regions.read(tmp_path / "a.txt")) == NAMES


def test_a_column_of_names_is_the_index(tmp_path):
    line = "chr1\t{}\t900\tpeak_{}\t50\t.\t4.1\t9.2\t7.3\t120\n"
    (path := tmp_path / "a.narrowPeak").write_text(line.format(5, 1) + line.format(5, 2))
    assert list(regions.read(path).index) == ["peak_1", "peak_2"]
    path.write_text(line.format(5, 1) + line.format(6, 1))
    assert regions.read(path)["name"].to_dict() == {"chr1:5-900": "peak_1", "chr1:6-900": "peak_1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# a\nchr1\t1\t5\n\nchr1\t9\n", "Line 4 of .*'chr1', '9', ''"),
        ("chr1 1 5\nchr1\t9\t12\nchr1\t19\t22\n", "Line 1"),
        ("chr1\t5\t5\n", "Line 1 .* start < end"),
        ("chr1\t-1\t5\n", "Line 1"),
        ("chr1\t1.5\t5\n", "Line 1"),
        ("chr1:1-5\nCD4\n", "Line 2 .* 'CD4'"),
        ("seqnames,start,end\nchr1,1,5\n", "may count from 1 or from 0"),
        ("chr1\t1.000\t2.000\n", "Line 1"),
        ("chr1,1.23457E+08,1.23458E+08\n", "Line 1"),
        ("chrom,start,end\n", "no rows below its header"),
        ("# nothing\n", "is empty"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "a.bed").write_text(text)
    with pytest.raises(ValueError, match=message):
        regions.read(tmp_path / "a.bed")


@pytest.mark.parametrize(
    "given",
    [
        TABLE,
        TABLE.set_axis(["Chromosome", "Start", "End"], axis=1).astype({"Chromosome": "category"}),
        pd.DataFrame(index=NAMES),
        pd.Index(["chr1-100-600", "chrX-1e+05-100500"]),
        np.array(["chr1_100_600", "chrX:100,000-100,500"]),
    ],
)
def test_each_form_of_regions(given):
    assert list(regions.merge(given).index) == NAMES


def test_merging_equals_painting_the_bases():
    rng = np.random.default_rng(0)
    for _ in range(20):
        starts = rng.integers(0, 300, 40)
        table = pd.DataFrame({"chrom": rng.choice(["chr1", "1", "chrM", "MT"], 40), "start": starts})
        table["end"] = starts + rng.integers(1, 30, 40)
        merged = regions.merge(table[:25], table[25:])
        for spellings in (["chr1", "1"], ["chrM", "MT"]):
            # The gaps between bases are painted too, so that regions which only touch stay apart.
            painted = np.zeros(700, int)
            for _, start, end in table[table["chrom"].isin(spellings)].to_numpy():
                painted[2 * start + 1 : 2 * end] = 1
            edges = (np.flatnonzero(np.diff(painted)) + 1).reshape(-1, 2) // 2
            np.testing.assert_array_equal(merged[merged["chrom"].isin(spellings)][["start", "end"]], edges)


def test_tiles(tmp_path):
    (tmp_path / "genome.fa.fai").write_text("chr1\t1000\t6\t60\t61\nchrM\t501\t1030\t60\t61\n")
    expected = ["chr1:0-500", "chr1:500-1000", "chrM:0-500", "chrM:500-501"]
    for sizes in (tmp_path / "genome.fa.fai", pd.Series({"chr1": 1000, "chrM": 501})):
        assert list(regions.tiles(sizes, 500).index) == places(regions.tiles(sizes, 5e2)) == expected
    with pytest.raises(ValueError, match="Choose a larger width"):
        regions.tiles({"chr1": 3_000_000_000}, 1)
    with pytest.raises(ValueError, match="width must be a whole number from 1"):
        regions.tiles({"chr1": 1000}, 0)


@pytest.mark.parametrize(
    "text",
    [
        "chr1\t1000\nchrM\t501\nTotal\t1501\n",
        "Sizes\nChromosome,Length\nchr1,1000\nchrM,501\nGrand Total,1501\n",
        "size;chrom\n1000;chr1\n501;chrM\n",
        '"length"\n"chr1" 1000\n"chrM" 501\n',
        ",name,size\n0,chr1,1000\n1,chrM,501\n",
    ],
)
def test_sizes_as_people_save_them(tmp_path, text):
    (tmp_path / "sizes.txt").write_text(text)
    assert list(regions.tiles(tmp_path / "sizes.txt", 1000).index) == ["chr1:0-1000", "chrM:0-501"]


GENES = [
    ("1", 1001, 3000, "+", "G1", "A", "protein_coding"),
    ("1", 9001, 9500, "-", "G2", "B", "protein_coding"),
    ("2", 5001, 6000, "+", "G3", "A", "protein_coding"),
    ("2", 5001, 6000, "+", "G4", "C", "lncRNA"),
    ("2", 5001, 505001, "+", "G5", "D", "protein_coding"),
]
DIALECTS = {
    "GENCODE": 'gene_id "{}"; gene_name "{}"; gene_type "{}"; level 2;',
    "Ensembl": 'gene_id "{}"; gene_version "1"; gene_name "{}"; gene_biotype "{}";',
    "GFF3": "ID=gene:x;gene_id={};Name={};biotype={};description=a gene_name b",
    "spreadsheet": '"gene_id ""{}""; gene_name ""{}""; gene_type ""{}"";"',
}


@pytest.mark.parametrize("has_gene_lines", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_genes(tmp_path, dialect, has_gene_lines):
    lines = ["##description: annotation of the human genome (GRCh38)"]
    for chrom, start, end, strand, *names in GENES:
        parts = [("gene", start, end)] * has_gene_lines + [("exon", start, start + 9), ("exon", end - 9, end)]
        attributes = DIALECTS[dialect].format(*names)
        lines += [f"{chrom}\tx\t{kind}\t{a}\t{b}\t.\t{strand}\t.\t{attributes}" for kind, a, b in parts]
    (path := tmp_path / "genes.gtf.gz").write_bytes(gzip.compress("\r\n".join(lines).encode()))
    found = regions.genes(path)
    assert places(found) == ["1:0-3000", "1:9000-11500", "2:3000-6000"]
    assert found["gene_id"].to_dict() == {"A": "G1", "B": "G2", "A-1": "G3"}
    assert set(found["genome"]) == {"GRCh38"}
    everything = regions.genes(path, upstream=0, biotypes=None, max_length=None)
    assert places(everything) == [f"{chrom}:{start - 1}-{end}" for chrom, start, end, *_ in GENES]


def test_a_gene_is_not_lost_to_spaces_or_capitals(tmp_path):
    line = '1\tx\t{}\t1\t5\t.\t+\t.\tgene_id{}"{}";\n'
    text = line.format("gene", " ", "A") + line.format(" Gene ", " ", "B") + line.format("gene", "\xa0", "C")
    (tmp_path / "genes.gtf").write_text(text, "utf-16")
    assert list(regions.genes(tmp_path / "genes.gtf").index) == ["A", "B", "C"]


def test_a_gene_with_no_line_of_its_own_spans_its_parts_beside_other_genes(tmp_path):
    lines = [
        ("exon", 3, 4, 'gene_id "A";'),
        ("gene", 1, 9, 'gene_id "A";'),
        ("protein_coding_gene", 11, 19, "ID=B"),
        ("gene.", 21, 29, 'gene_id "C";'),
        ("exon", 31, 33, 'gene_id "GFP";'),
        ("exon", 37, 39, 'gene_id "GFP";'),
        ("chromosome", 1, 99, "ID=1"),
    ]
    (path := tmp_path / "genes.gtf").write_text(
        "".join("1\tx\t{}\t{}\t{}\t.\t+\t.\t{}\n".format(*each) for each in lines)
    )
    found = regions.genes(path, upstream=0)
    assert list(found.index) == ["A", "B", "C", "GFP"]
    assert places(found) == ["1:0-9", "1:10-19", "1:20-29", "1:30-39"]


def test_bad_annotations(tmp_path):
    good = '1\tx\tgene\t1\t5\t.\t+\t.\tgene_id "G"; gene_type "lncRNA";\n'
    (path := tmp_path / "genes.gtf").write_text(good + "chr1\t1\t5\n")
    with pytest.raises(ValueError, match=r"Line 2 of .* is not GTF"):
        regions.genes(path)
    path.write_text(good)
    with pytest.raises(ValueError, match="Its biotypes are 'lncRNA'"):
        regions.genes(path)
    (cut := tmp_path / "cut.gtf.gz").write_bytes(gzip.compress(good.encode() * 100)[:-20])
    with pytest.raises((EOFError, ValueError, OSError), match=r"cut\.gtf\.gz"):
        regions.genes(cut)
