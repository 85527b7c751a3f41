import cellpipes
from tests.formats.files import (
    assert_reads,
    close_files,
    counts,
    open_under,
    write_hdf5,
    write_zarr,
    zipped,
)

VALUES = counts((6, 5))


def test_nothing_stays_open(tmp_path):
    folder = write_zarr(tmp_path / "z", VALUES)
    opened = [cellpipes.open(path) for path in (write_hdf5(tmp_path / "h", VALUES), folder, zipped(folder))]
    assert open_under(tmp_path) == []
    for cells in opened:
        assert_reads(cells, VALUES)
    assert open_under(tmp_path)
    close_files(opened[0])
    assert open_under(tmp_path) == []
