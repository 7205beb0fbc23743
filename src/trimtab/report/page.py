"""Renders the HTML page. It has no script, and its content security policy forbids any request."""

import base64
import html
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

from trimtab.core.version import __version__
from trimtab.report.drawing import Plot

MARK = "made by trimtab report"
"""A text in every page and picture, by which a later report knows that it may replace the file."""

PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="generator" content="{mark} {version}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; color: #222; background: white;
       max-width: 58rem; margin: 2rem auto; padding: 0 1rem; }}
h1, h2 {{ overflow-wrap: anywhere; }}
h1 {{ font-size: 1.5rem; }}
h2 {{ font-size: 1.1rem; margin: 2.2rem 0 0.2rem; }}
p {{ color: #555; margin: 0 0 0.6rem; }}
img {{ width: 100%; }}
div {{ overflow-x: auto; }}
table {{ border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums; }}
th, td {{ text-align: left; vertical-align: top; padding: 0.25rem 1.2rem 0.25rem 0;
         border-bottom: 1px solid #ddd; }}
</style>
</head>
<body>
<h1>{title}</h1>
{sections}
</body>
</html>
"""


class PageTable(NamedTuple):
    title: str
    caption: str
    header: Sequence[Any]
    rows: Sequence[Sequence[Any]]


def render(title: str, sections: Sequence[Plot | PageTable]) -> str:
    parts = "\n".join(
        f"<h2>{_text(each.title)}</h2>\n<p>{_text(each.caption)}</p>\n"
        + (_table(each) if isinstance(each, PageTable) else _image(each))
        for each in sections
    )
    return PAGE.format(mark=MARK, version=__version__, title=_text(title), sections=parts)


def picture(plot: Plot, kind: str) -> bytes:
    assert plot.figure is not None
    file = io.BytesIO()
    plot.figure.savefig(file, format=kind, dpi=150, metadata={"Creator": MARK})
    return file.getvalue()


def _image(plot: Plot) -> str:
    if plot.figure is None:
        return ""
    data = base64.b64encode(picture(plot, "svg")).decode()
    return f'<img alt="{_text(plot.title)}" src="data:image/svg+xml;base64,{data}">'


def _table(table: PageTable) -> str:
    def row(cells: Sequence[Any], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>\n"

    rows = "".join(row(cells, "td") for cells in table.rows)
    return f"<div><table>\n{row(table.header, 'th') if table.header else ''}{rows}</table></div>"


def _text(value: Any) -> str:
    return html.escape(str(value))
