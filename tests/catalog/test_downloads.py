import gzip
import io
import tarfile

import numpy as np
import pytest

import cellpipes
from tests.catalog.samples import rewrite, write_tenx_h5


def tar_bytes():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("cells.h5ad"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        pytest.param(b"", "It is empty", id="empty"),
        pytest.param(gzip.compress(b"\x89HDF\r\n\x1a\n"), "unpack it", id="gzip"),
        pytest.param(tar_bytes(), "unpack it", id="tar"),
        pytest.param(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull", id="lfs"),
        pytest.param(b"\n<!DOCTYPE html><title>Sign in</title>", "web page", id="page"),
    ],
)
def test_what_a_download_left_is_named(tmp_path, content, advice):
    path = tmp_path / "cells.h5ad"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=advice):
        cellpipes.open(path)


def test_a_motif_matrix_is_not_called_rna(tmp_path):
    path = write_tenx_h5(tmp_path / "filtered_tf_bc_matrix.h5", [0, 2])
    rewrite(path, "matrix/features/feature_type", np.array([b"Motifs"] * 2))
    assert list(cellpipes.open(path).var) == ["Motifs"]
