"""Large row groups, which are read on from where they were left, with the sizes scaled down."""

import gc
import weakref
from itertools import islice

import pytest

import cellpipes
from tests.parquet.atlases import check_batches, counts, write_tahoe

# isort: split
from cellpipes._formats.parquet import files, matrix
from cellpipes._plan import profile
from cellpipes._runtime import kept

VALUES = counts(2800)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(matrix, "_LARGE_GROUP_VALUES", 0)
    monkeypatch.setattr(matrix, "_KEPT_PIECE_VALUES", 300)
    monkeypatch.setattr(files, "_BUFFER_BYTES", 1024)
    monkeypatch.setattr(profile, "_PART_BYTES", 1000)
    monkeypatch.setattr(profile, "_STEP_BYTES", 4000)
    return write_tahoe(tmp_path / "atlas", VALUES, 14, 200)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_group_is_opened_at_most_twice_in_an_epoch(folder, tmp_path, monkeypatch, workers):
    log, pieces = tmp_path / "opened", files.ParquetFile.pieces

    def logged(self, *arguments, **options):
        with log.open("a") as file:
            print(self.name, file=file)
        return pieces(self, *arguments, **options)

    monkeypatch.setattr(files.ParquetFile, "pieces", logged)
    pipe = cellpipes.open(folder).shuffle(seed=0, window=280).batch(28).densify()
    with pipe.loader(workers=workers, start_method="fork" if workers else None) as loader:
        assert len(set(check_batches(islice(loader, 80), VALUES))) == 2240
    assert 14 <= len(log.read_text().splitlines()) <= 28


def test_few_groups_are_kept_and_none_outlives_its_cells(folder, monkeypatch):
    monkeypatch.setattr(kept, "BUDGET", matrix._CURSOR_BYTES * 11 // 2)
    alive, start = weakref.WeakSet(), matrix._Cursor.__init__
    monkeypatch.setattr(
        matrix._Cursor, "__init__", lambda self, pieces: alive.add(self) or start(self, pieces)
    )
    cells = cellpipes.open(folder)
    cells.fetch(range(0, 2800, 100))
    assert len(alive) == 5
    del cells
    gc.collect()
    assert not alive


def test_a_group_is_cached_and_summed_in_steps(folder):
    cells = cellpipes.open(folder)
    assert cells.qc("X")["total_counts"].tolist() == VALUES.sum(axis=1).tolist()
    assert len(check_batches(cells.cache().batch(500).densify(), VALUES)) == 2800


def test_scattered_reads_recommend_a_cache_and_a_shuffle_does_not(folder, monkeypatch):
    monkeypatch.setattr(profile, "_LEAST_WASTE_BYTES", 0)
    cells = cellpipes.open(folder)
    with cells.shuffle(seed=0, window=280).batch(28).loader() as loader:
        assert sum(1 for _ in range(2) for _ in loader) == 200
    with pytest.warns(UserWarning, match=r"call \.cache\(\)"):
        list(cellpipes.open(folder).shuffle(seed=0, block=1, window=56).batch(28))
