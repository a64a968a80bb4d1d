"""Each lab, as a notebook in a real kernel. Its answers assert what they say."""

import jupytext
import pytest
from nbclient import NotebookClient

from tests.test_docs import ROOT


@pytest.mark.parametrize("lab", sorted(ROOT.glob("docs/labs/*.py")), ids=lambda path: path.stem)
def test_a_lab_runs_as_a_notebook(lab, tmp_path):
    notebook = jupytext.read(lab)
    here = {"metadata": {"path": str(tmp_path)}}
    NotebookClient(notebook, timeout=300, kernel_name="python3", resources=here).execute()
    text = lab.read_text()
    assert text.count("**Exercise") == text.count("**Answer") >= 3
    assert text.partition("## Answers")[2].count("\nassert ") >= 3
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    shown = {kind for output in outputs for kind in output.get("data", ())}
    assert "text/html" in shown or "transformer" in lab.stem
