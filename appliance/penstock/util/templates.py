"""Renders the shipped Jinja templates.

XML and HTML templates escape every value, so a user's text stays text.
"""

import jinja2

from penstock.util import paths

_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(paths.DATA),
    autoescape=jinja2.select_autoescape(["xml.j2", "html.j2"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
# QEMU splits options at commas, and reads a doubled one as part of the value.
_environment.filters["qemu_option"] = lambda value: str(value).replace(",", ",,")


def render(template: str, /, **values: object) -> str:
    """Render a template, named by its path under the package's data folder."""
    return _environment.get_template(template).render(values)
