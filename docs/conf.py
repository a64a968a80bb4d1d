"""The manual as a site: python -m sphinx -W docs SITE"""

import sys
from pathlib import Path

import refbn

sys.path.insert(0, str(Path(__file__).parent))

project, release = "refbn", refbn.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
extensions += ["generated"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
default_role = "code"  # for the backticks in docstrings
smartquotes = False  # which would turn the -- of a flag into a dash
highlight_language = "none"
exclude_patterns = ["**/.ipynb_checkpoints"]

autodoc_default_options = {"members": True, "member-order": "alphabetical"}
autodoc_typehints = "none"  # the docstrings give the shapes, which say more
add_module_names = False
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True
napoleon_numpy_docstring = False

html_title = "refbn"
html_show_copyright = html_show_sourcelink = False
html_theme_options = {
    "description": "A NumPy reference for transformers that compute a Bayesian network's MLE",
    "page_width": "1240px",
    "code_font_size": "0.82em",
    "sidebar_width": "250px",
    "body_max_width": "none",
    "font_family": "system-ui, sans-serif",
    "font_size": "16px",
}
html_sidebars = {"**": ["about.html", "searchfield.html", "navigation.html"]}
