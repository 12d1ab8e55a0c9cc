"""Execute the notebooks in place: `python notebooks/run.py [NOTEBOOK ...]`."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent


def execute(notebook):
    NotebookClient(notebook, timeout=1800, record_timing=False, coalesce_streams=True).execute()


if __name__ == "__main__":
    for path in sys.argv[1:] or sorted(FOLDER.glob("*.ipynb")):
        print(Path(path).name, flush=True)
        notebook = nbformat.read(path, as_version=4)
        execute(notebook)
        for cell in notebook.cells:
            if cell.cell_type == "code":  # warnings and progress bars name local paths
                cell.outputs = [out for out in cell.outputs if out.get("name") != "stderr"]
        nbformat.write(notebook, path)
