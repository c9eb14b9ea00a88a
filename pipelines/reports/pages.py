"""Self-contained HTML pages: no script, and nothing fetched from anywhere."""

import time

import jinja2

from pipelines.base.text import figure


def render(template: str, **values: object) -> str:
    loader = jinja2.PackageLoader("pipelines", "")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters.update(figure=figure)
    return pages.get_template(template).render(written=time.strftime("%Y-%m-%d %H:%M %Z"), **values)
