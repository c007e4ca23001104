"""Sphinx settings. The API pages import framefuse, so it must be installed."""

import framefuse

project = "framefuse"
release = framefuse.__version__
extensions = ["sphinx.ext.autodoc"]
default_role = "code"
exclude_patterns = ["_build"]
autodoc_typehints = "none"
autodoc_member_order = "bysource"
html_theme_options = {
    "description": "NumPy code as it is written, compiled",
    "page_width": "1040px",
}
