"""What must hold whether or not torchdata has DataLoader2. CI also runs this file on torchdata 0.11."""

import importlib.util
import re
from pathlib import Path

import pytest
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from tests.loading.data import order, right_epoch
from tests.loading.processes import needs_proc, nothing_left

HAS_DATALOADER2 = importlib.util.find_spec("torchdata.dataloader2") is not None


@pytest.fixture
def pipe(small):
    return cellpipes.open(small).shuffle(0).batch(10).densify().pin()


def test_the_classes_are_torchdatas_wherever_it_has_them():
    for ours in (cellpipes.Loader, cellpipes.ReadingService):
        assert any(base.__module__.startswith("torchdata.") for base in ours.__mro__) == HAS_DATALOADER2


@pytest.mark.parametrize(
    ("statement", "module"),
    [
        (r"torch\.utils\.data(\.datapipes| import .*DataPipe)", "datapipes.py"),
        ("torchdata", "dataloader2.py"),
    ],
)
def test_one_module_imports_what_torch_may_remove(statement, module):
    sources = Path(cellpipes.__file__).parent.rglob("*.py")
    pattern = re.compile(rf"^ *(from|import) {statement}", re.MULTILINE)
    assert [path.name for path in sources if pattern.search(path.read_text())] == [module]


def test_order_values_and_resume(pipe, small, workers):
    with pipe.loader(workers) as loader:
        batches = iter(loader)
        first = [next(batches) for _ in range(4)]
        state = loader.state_dict()
    with pipe.loader() as resumed:
        resumed.load_state_dict(state)
        assert right_epoch([*first, *resumed], small) == order(pipe)


@needs_proc
def test_a_loader_lives_as_long_as_its_iterator(pipe, small):
    with nothing_left():
        batches = iter(pipe.loader(1))
        right_epoch(batches, small)
        del batches


@needs_proc
def test_an_error_leaves_the_loader_usable_and_closing_it_is_final(small):
    failures = [OSError("once")]

    def fail_once(batch):
        if failures:
            raise failures.pop()
        return batch

    with nothing_left(), cellpipes.open(small).batch(10).map(fail_once).loader() as loader:
        with pytest.raises(OSError, match="once"):
            list(loader)
        right_epoch(loader, small)
    with pytest.raises(RuntimeError, match="shut down"):
        iter(loader)


def test_torchs_own_datapipes_run_in_the_workers():
    with cellpipes.Loader(IterableWrapper(range(9)).sharding_filter(), workers=2) as loader:
        assert list(loader) == list(range(9))


@pytest.mark.skipif(HAS_DATALOADER2, reason="this torchdata has the stage")
def test_a_stage_that_torchdata_has_dropped_is_explained(pipe):
    with pytest.raises(AttributeError, match="torchdata's datapipes"):
        pipe.header(3)
