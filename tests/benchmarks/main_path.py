"""Sampling, counting, reading and emulation, beside pgmpy and pyAgrum.

python -m tests.benchmarks.main_path
"""

from tests.benchmarks.harness import data_folder, race, race_tenfold, report, report_speedup  # isort: skip

import gzip
import logging
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import pyagrum
from pgmpy.readwrite import BIFReader
from pgmpy.sampling import BayesianModelSampling

import refbn
from tests.peers.pgmpy_bridge import pgmpy_fit


def unpacked(name, folder):
    path = Path(folder) / f"{name}.bif"
    path.write_bytes(gzip.decompress((data_folder() / f"bnlearn/{name}.bif.gz").read_bytes()))
    return str(path)


def pgmpy_read(path):
    return BIFReader(path).get_model()


def pgmpy_sample(model, n):
    return BayesianModelSampling(model).forward_sample(n, seed=0, show_progress=False, n_jobs=1)


def sampling_and_counting(path, folder):
    ours, agrum, pgm = refbn.load_network(path), pyagrum.loadBN(path), pgmpy_read(path)
    n = 100_000
    times = race(
        lambda: refbn.sample(ours, n, rng=0),
        lambda: pyagrum.BNDatabaseGenerator(agrum).drawSamples(n),
        lambda: pgmpy_sample(pgm, n),
    )
    report_speedup("Sample 100,000 ALARM rows, against pyAgrum", times[0], times[1], 20)
    report_speedup("Sample 100,000 ALARM rows, against pgmpy", times[0], times[2], 80)

    # Each side starts from its own parsed rows. A learner caches, so each run gets a new one.
    rows, table = refbn.sample(ours, n, rng=0), f"{folder}/rows.csv"
    refbn.save_rows(ours.graph, rows, table)
    learners = [pyagrum.BNLearner(table, agrum) for _ in range(5)]
    for learner in learners:
        learner.setNumberOfThreads(1)
        learner.useSmoothingPrior(1e-9)  # it refuses an unseen configuration without a prior
    waiting = iter(learners)
    times = race(
        lambda: refbn.fit(ours.graph, rows),
        lambda: next(waiting).learnParameters(agrum.dag()),
    )
    report_speedup("Fit those rows, against pyAgrum", *times, 4)


def pgmpy_job(path):
    """Read, sample 10,000 rows and fit. It is also the unit of time for the bnlearn benchmark."""
    graph = refbn.load_graph(path)
    return lambda: pgmpy_fit(graph, pgmpy_sample(pgmpy_read(path), 10_000))


def whole_job(path):
    def ours():
        network = refbn.load_network(path)
        refbn.emulate(refbn.construct(network.graph), refbn.sample(network, 10_000, rng=0))

    report_speedup("Read, sample, emulate ALARM, against pgmpy", *race(ours, pgmpy_job(path)), 10)


def chains():
    def job(n_variables, n_rows):
        text = "[X0]" + "".join(f"[X{i + 1}|X{i}]" for i in range(n_variables - 1))
        network = refbn.load_network(text, rng=0)
        rows = refbn.sample(network, n_rows, rng=0)
        return lambda: refbn.emulate(refbn.construct(network.graph), rows)

    for n_rows in 100, 10_000:
        short, long = race_tenfold(job(300, n_rows), job(3000, n_rows))
        measured = f"{long / short:.1f}x the time ({short:.2f} s, {long:.2f} s)"
        report(
            f"Chain of 3,000 against 300, {n_rows:,} rows", measured, "<= 15x", long / short <= 15
        )


def scaling(path):
    network = refbn.load_network(path)
    model = refbn.construct(network.graph)
    few, many = (refbn.sample(network, n, rng=0) for n in (10_000, 100_000))
    short, long = race_tenfold(
        lambda: refbn.emulate(model, few), lambda: refbn.emulate(model, many)
    )
    measured = f"{long / short:.1f}x the time ({short:.2f} s, {long:.2f} s)"
    report("Emulate 10,000 and then 100,000 rows", measured, "<= 12x", long / short <= 12)
    peaks = []
    for rows in (few, many):
        tracemalloc.start()
        refbn.emulate(model, rows)
        peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
        tracemalloc.stop()
    measured = f"{peaks[0]:.1f} MB, {peaks[1]:.1f} MB"
    report("Memory beyond the rows", measured, "<= 10 MB", peaks[1] <= 10)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    pyagrum.setNumberOfThreads(1)
    with tempfile.TemporaryDirectory() as folder:
        alarm, munin = unpacked("alarm", folder), unpacked("munin", folder)
        sampling_and_counting(alarm, folder)
        times = race(lambda: refbn.load_network(munin), lambda: pgmpy_read(munin), repeats=3)
        report_speedup("Read munin.bif, against pgmpy", *times, 15)
        whole_job(alarm)
        chains()
        scaling(alarm)
