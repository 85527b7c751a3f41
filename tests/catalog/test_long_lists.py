"""Long lists of h5ad files, whose structure is read without h5py where that is sure to give the same."""

import contextlib
import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest

import cellpipes
from tests.catalog.long_lists import GENES, LONG, dense, read_all, replace, sample, write


@pytest.fixture
def h5py_opens(monkeypatch):
    """Return a list that gains an entry whenever h5py opens a file."""
    opens, real = [], h5py.h5f.open
    monkeypatch.setattr(h5py.h5f, "open", lambda name, *a, **k: opens.append(name) or real(name, *a, **k))
    return opens


@pytest.fixture
def two_are_many(monkeypatch):
    """Spare the time that h5py would take for a long list."""
    monkeypatch.setattr("cellpipes._formats.containers.streamed.MOST_IN_SHORT_LIST", 1)


def assert_holds_the_sample(path):
    expected = sample(0)
    cells = cellpipes.open([path, path])
    alone = cellpipes.open(path)
    last = cells.subset(slice(len(cells) - len(alone), None))
    np.testing.assert_array_equal(read_all(last), dense(expected))
    assert last.obs.index.tolist() == expected.obs_names.tolist()
    for name in expected.obs:
        assert last.obs[name].tolist() == expected.obs[name].tolist()
    pd.testing.assert_frame_equal(cells.var["X"], alone.var["X"])


@pytest.mark.parametrize(
    ("layout", "compression", "dtype"),
    [
        ("csr", None, np.float32),
        ("csr", "gzip", np.int64),
        ("csc", None, np.float64),
        ("csc", "gzip", np.uint16),
        ("csr", "lzf", np.int8),
        ("dense", None, np.float32),
        ("dense", "gzip", np.int32),
    ],
)
def test_what_anndata_writes_needs_no_h5py(tmp_path, h5py_opens, layout, compression, dtype):
    data = sample(0, layout=layout, dtype=dtype)
    path = write(data, tmp_path / "a.h5ad", compression=compression)
    h5py_opens.clear()
    cells = cellpipes.open([path] * LONG, obs=["accession", "passes", "note"], var_names="symbol")
    np.testing.assert_array_equal(read_all(cells), np.tile(dense(data), (LONG, 1)))
    assert cells.var["X"].index.tolist() == data.var["symbol"].tolist()
    for name in data.obs:
        assert cells.obs[name].tolist() == data.obs[name].tolist() * LONG
    assert not h5py_opens


def test_deep_trees_and_many_heaps(tmp_path, h5py_opens):
    """Hundreds of chunks, members and kilobytes of names need more than one node or collection."""
    data = sample(0, genes=[f"gene {i} " + "x" * (i % 40) for i in range(6000)])
    path = write(data, tmp_path / "a.h5ad", compression="gzip")
    with h5py.File(path, "r+") as file:
        replace(file, "X/data", data.X.data, chunks=(50,), compression="gzip", shuffle=True)
        replace(file, "X/indices", data.X.indices, chunks=(70,))
        for i in range(300):
            file[f"other {i}"] = i
    h5py_opens.clear()
    cells = cellpipes.open([path] * LONG)
    np.testing.assert_array_equal(read_all(cells.subset(slice(12))), dense(data))
    assert cells.var["X"].index.tolist() == data.var_names.tolist()
    assert not h5py_opens


def link_data(file):
    file.move("X/data", "values")
    file["X/data"] = h5py.SoftLink("/values")


def track_order(file):
    file.move("obs", "old")
    file.create_group("obs", track_order=True).attrs.update(file["old"].attrs)
    for name in file["old"]:
        file.move(f"old/{name}", f"obs/{name}")


@pytest.mark.parametrize(
    "edit",
    [
        lambda file: replace(file, "X/data", file["X/data"][:].astype(">f4")),
        lambda file: replace(file, "X/data", file["X/data"][:], fletcher32=True),
        lambda file: replace(file, "X/indices", file["X/indices"][:], scaleoffset=0),
        lambda file: replace(file, "obs/note", np.array([note.encode() for note in sample(0).obs["note"]])),
        lambda file: file["X"].attrs.create("encoding-type", np.bytes_("csr_matrix")),
        lambda file: file["obs"].attrs.create("unused", h5py.Empty("f")),
        link_data,
        track_order,
    ],
)
def test_other_layouts_go_to_h5py(tmp_path, two_are_many, edit):
    path = write(sample(0), tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        edit(file)
    assert_holds_the_sample(path)


@pytest.mark.parametrize("options", [{"libver": "latest"}, {"userblock_size": 512}])
def test_other_superblocks(tmp_path, two_are_many, h5py_opens, options):
    with h5py.File(tmp_path / "a.h5ad", "w", **options) as file:
        anndata.io.write_elem(file, "/", sample(0))
    cellpipes.open([tmp_path / "a.h5ad"] * 2, obs=list(sample(0).obs))
    assert not h5py_opens
    assert_holds_the_sample(tmp_path / "a.h5ad")


def test_unwritten_chunks_are_refused(tmp_path):
    path = write(sample(0), tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        values = file["X/data"][:]
        replace(file, "X/data", None, shape=values.shape, dtype=values.dtype, chunks=(8,))
        file["X/data"][8:] = values[8:]
    with pytest.raises(OSError, match="never written"):
        cellpipes.open([path] * LONG)


def as_nullable(path):
    """Store the index as anndata does with pandas 3."""
    with h5py.File(path, "r+") as file, anndata.settings.override(allow_write_nullable_strings=True):
        names = pd.array(np.asarray(anndata.io.read_elem(file["var/_index"]), object), "string")
        anndata.io.write_elem(file["var"], "_index", names)


@pytest.mark.parametrize("form", ["plain", "gzip", "nullable"])
def test_one_other_name_or_order_is_noticed(tmp_path, h5py_opens, form):
    """The three files differ in their heaps alone: the arrays of references to the names are equal."""
    lists = {"usual": GENES, "renamed": [*GENES[:-1], "ENSG00000000099"], "turned": GENES[::-1]}
    samples = {key: sample(0, genes=genes) for key, genes in lists.items()}
    compression = "gzip" if form == "gzip" else None
    paths = {key: write(data, tmp_path / key, compression=compression) for key, data in samples.items()}
    if form == "nullable":
        for path in paths.values():
            as_nullable(path)
    usual = [paths["usual"]] * LONG
    h5py_opens.clear()

    with pytest.raises(ValueError, match="renamed:var have different features"):
        cellpipes.open([*usual, paths["renamed"], paths["usual"]])
    cells = cellpipes.open([paths["turned"], *usual, paths["turned"], paths["usual"]])
    expected = [dense(samples["turned"]), dense(samples["usual"])[:, ::-1]]
    np.testing.assert_array_equal(read_all(cells)[-24:], np.vstack(expected))
    assert not h5py_opens


def test_names_that_differ_only_in_where_they_end(tmp_path):
    first, second = (
        write(sample(0, genes=genes), tmp_path / genes[0]) for genes in (["ab", "c"], ["a", "bc"])
    )
    with pytest.raises(ValueError, match="different features"):
        cellpipes.open([first] * LONG + [second])


@pytest.mark.parametrize("kind", [list, pd.Categorical])
def test_a_column_of_names_is_compared_too(tmp_path, kind):
    samples = [sample(0), sample(0)]
    samples[0].var["symbol"], samples[1].var["symbol"] = kind(GENES), kind(GENES[::-1])
    paths = [write(data, tmp_path / str(i)) for i, data in enumerate(samples)]
    cells = cellpipes.open([paths[0]] * LONG + [paths[1]], var_names="symbol")
    np.testing.assert_array_equal(read_all(cells)[-12:], dense(samples[1])[:, ::-1])


def test_same_names_in_other_encodings_are_one_list(tmp_path):
    """Repeated names are allowed only between files whose lists are the same."""
    path, other = (write(sample(0), tmp_path / name) for name in "ab")
    for each, dtype in ((path, h5py.string_dtype()), (other, "S1")):
        with h5py.File(each, "r+") as file:
            replace(file, "var/_index", np.array([b"g"] * len(GENES), dtype))
    assert cellpipes.open([path] * LONG + [other, path]).var["X"].index.tolist() == ["g"] * len(GENES)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_public_files_give_the_same_as_alone(shared_data, two_are_many):
    paths = sorted(filter(h5py.is_hdf5, shared_data.glob("*.*")))
    for path in (path for path in paths if "no_X" not in path.name):
        alone, twice = cellpipes.open(path), cellpipes.open([path, path])
        last = twice.subset(slice(len(alone), None))
        pd.testing.assert_frame_equal(last.obs.astype(str), alone.obs.astype(str))
        for key in alone.var:
            pd.testing.assert_frame_equal(twice.var[key], alone.var[key])
            np.testing.assert_array_equal(*(read_all(each.subset(slice(50)), key) for each in (last, alone)))


def outcome(paths):
    """Return what the last file holds, or None if it is refused."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cells = cellpipes.open(paths, obs=["accession"], join="outer")
        cells = cells.subset(slice(len(cells) - 12, None))
        return read_all(cells).tobytes(), cells.obs.astype(str).to_csv(), cells.var["X"].index.tolist()
    return None


@pytest.mark.slow
@pytest.mark.parametrize(("compression", "libver"), [(None, None), ("gzip", None), ("gzip", "latest")])
def test_damage_never_gives_other_values_than_h5py(tmp_path, two_are_many, compression, libver):
    path = write(sample(0), tmp_path / "a.h5ad", compression=compression)
    if libver:
        with h5py.File(path, "w", libver=libver) as file:
            anndata.io.write_elem(file, "/", sample(0), dataset_kwargs={"compression": compression})
    sound, content = outcome([path, path]), path.read_bytes()
    random, refused = np.random.default_rng(0), 0
    for number, place in enumerate(random.choice(np.flatnonzero(np.frombuffer(content, np.uint8)), 60)):
        damaged = tmp_path / f"{number}.h5ad"
        damaged.write_bytes(
            content[:place] + bytes([content[place] ^ 1 << number % 3]) + content[place + 1 :]
        )
        found = outcome([damaged, damaged])
        refused += found is None
        # Damage that h5py refuses may lie in a part that is not needed.
        assert found == (by_h5py := outcome([damaged])) or (by_h5py is None and found == sound), place
    assert refused


def test_truncated_and_changed_files(tmp_path):
    path = write(sample(0), tmp_path / "a.h5ad")
    cells = cellpipes.open([path] * LONG)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(OSError, match="changed since it was opened"):
        cells.obs  # noqa: B018
    with pytest.raises(OSError, match=r"a\.h5ad is an HDF5 file, but is truncated"):
        cellpipes.open([path] * LONG)
