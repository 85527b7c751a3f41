"""Absurd arguments are refused at once. A call that is not meets a cap on memory and CPU time."""

import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys
import anndata, numpy as np, psutil, scipy.sparse
import cellpipes

def open_cells(n_cells, n_genes):
    return cellpipes.open(anndata.AnnData(scipy.sparse.eye(n_cells, n_genes, format="csr", dtype="f4")))

few, many = open_cells(2000, 30).batch(256), open_cells(400_000, 50_000)
graph, large_graph = (scipy.sparse.eye(n, k=1, format="csr") for n in (2000, 400_000))

process = psutil.Process()
memory, seconds = process.memory_info().data + (1 << 30), int(sum(process.cpu_times()[:2])) + 120
resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
for call in sys.argv[1:]:
    try:
        pipe = eval(call)
        # A loader that was not refused is never started, since the caps do not count processes.
        print("built" if isinstance(pipe, cellpipes.Loader) else next(iter(pipe))["X_tokens"][1].tolist())
    except Exception as error:
        print(f"{type(error).__name__}: {error}".splitlines()[0])
"""

OUTCOMES = {
    "few.tokenize('X', 10**7)": "ValueError: length must be at most 1,048,576",
    "few.tokenize('X', 10**30, trim=True)": "ValueError: length must fit in an int64",
    "many.batch(400_000).tokenize('X', 10**6)": "ValueError: 400,000 cells of 1,000,000 tokens would take",
    "few.neighbors(graph, 2000).tokenize('neighbor_X', 10**6)": "ValueError: 512,000 cells of 1,000,000",
    "few.tokenize('X', 8, cls=2**63)": "ValueError: cls must fit in an int64",
    "few.tokenize('X', 8, pad=-(10**30))": "ValueError: pad must fit in an int64",
    "few.tokenize('X', 8).mask_tokens('X', token=2**64)": "ValueError: token must fit in an int64",
    "few.tokenize('X', 8, vocabulary={'1': 2**63})": "ValueError: vocabulary must map names to integers",
    "few.select('X', range(10**9))": "ValueError: features is range(0, 1000000000), and a range may list",
    "few.tokenize('X', 8, scale=range(1, 10**30))": "ValueError: scale is range(1, ",
    "few.bin('X', 2**24)": "ValueError: bins must be an integer from 3 to 16,384",
    "few.neighbors(graph, 10**7)": "ValueError: k must be at most 65,536",
    "few.neighbors(graph, 10**30)": "ValueError: k must be at most 65,536",
    "many.assign(**{f'c{i}': 1 for i in range(50)}).batch(400_000).neighbors(large_graph, 60_000)": (
        "ValueError: 60,000 neighbours of each of 400,000 cells would take"
    ),
    "many.batch(20_000).neighbors(large_graph, 1000).densify()": "ValueError: The dense matrices would take",
    "many.assign(own=np.arange(400_000)).batch().statistics('X', by='own')": (
        "MemoryError: .statistics() would take 860 GB for 400,000 groups of 50,000 features"
    ),
    "many.assign(own=np.arange(400_000)).highly_variable('X', batch='own')": (
        "MemoryError: .highly_variable() would take 2.4 TB for 400,000 groups"
    ),
    "few.loader(workers=10**6)": "ValueError: workers must be at most 1,024",
    "few.loader(threads=10**6)": "ValueError: threads must be at most 1,024",
    # These large numbers take no memory.
    "few.tokenize('X', 10**9, trim=True)": "[1]",
    "few.tokenize('X', 1, vocabulary={str(i): 2**62 + i for i in range(30)})": f"[{2**62 + 1}]",
}


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap on memory.")
def test_absurd_arguments_are_refused_within_a_cap_on_memory_and_time():
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM, *OUTCOMES], capture_output=True, text=True, timeout=600, check=False
    )
    assert run.returncode == 0, run.stderr
    lines = zip(OUTCOMES.items(), run.stdout.splitlines(), strict=True)
    assert {call: line[: len(expected)] for (call, expected), line in lines} == OUTCOMES
