import sys

import pandas as pd
from dask.distributed import Client, LocalCluster

from tests.learning.test_training import sweep_results


def test_a_sweep_is_the_same_on_a_dask_cluster():
    local = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster) as to:
        assert sweep_results(to.get_executor()) == sweep_results(None)


def test_the_command_runs_on_a_scheduler_and_pandas_takes_its_table(run):
    local = {"host": "127.0.0.1", "dashboard_address": None}
    flags = "[A][B|A]", "--grid", "rate=0.01,1e6", "norm=on,off", "--steps", 30, "--episodes", 10
    with LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        assert run("sweep", *flags, "--dask", cluster.scheduler_address, "-o", "a.csv")[0] == 0
    run("sweep", *flags, "-o", "b.csv")
    there, here = (
        pd.read_csv(name).drop(columns=["seconds", "file"]) for name in ("a.csv", "b.csv")
    )
    pd.testing.assert_frame_equal(there, here)
    assert (here["ratio"].dtype, here["norm"].dtype, here["error"].count()) == (float, bool, 2)


def test_workers_that_lack_refbn_are_named(run):
    def uninstall():
        sys.modules["refbn"] = None  # which makes its import fail

    local = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster, Client(cluster) as to:
        to.run(uninstall)
        flags = "--grid", "rate=0.01", "--dask", cluster.scheduler_address, "-o", "a.csv"
        status, _, err = run("sweep", "[A]", *flags)
    assert (status, "is not installed on the Dask workers at 'tcp://" in err) == (2, True)
