"""A transformer that computes the MLE of a Bayesian network from the rows in its prompt.

The public names are those in the __all__ of refbn, refbn.nn, refbn.training, refbn.oracle,
refbn.oracle.strategies and refbn.studies. Everything else is internal.
"""

from refbn import training as training
from refbn.api import (
    emulate,
    fit,
    generate,
    held_out,
    load_graph,
    load_network,
    load_rows,
    sample,
    save_network,
    save_rows,
    to_columns,
    trace,
)
from refbn.api.examples import match_table
from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.emulation.construction import Construction, construct
from refbn.emulation.model import Model
from refbn.emulation.tracing import Trace
from refbn.errors import Diverged, InputError, InputNotice
from refbn.learning.checkpoints import load_model, save_model
from refbn.learning.evaluation import Score, evaluate
from refbn.learning.model import TrainedModel
from refbn.learning.probes import probe
from refbn.learning.sweeps import Trial, sweep
from refbn.learning.training import train

__version__ = "0.1.0"

__all__ = [
    "Construction",
    "Diverged",
    "Graph",
    "InputError",
    "InputNotice",
    "Model",
    "Network",
    "Score",
    "Trace",
    "TrainedModel",
    "Trial",
    "construct",
    "emulate",
    "evaluate",
    "fit",
    "generate",
    "held_out",
    "load_graph",
    "load_model",
    "load_network",
    "load_rows",
    "match_table",
    "probe",
    "sample",
    "save_model",
    "save_network",
    "save_rows",
    "sweep",
    "to_columns",
    "trace",
    "train",
]
