"""Build the manual with `sphinx-build -W docs docs/_build`."""

project = "qarray"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme, html_title, html_show_copyright = "furo", "qarray", False
default_role = "literal"
myst_heading_anchors = 3
autodoc_typehints, autodoc_member_order = "none", "bysource"
autodoc_default_options = {"members": True}
