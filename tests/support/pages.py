"""The Python blocks of the documentation."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^(<!-- not run -->\n+)?```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The integration tests run these.
NEED_SERVERS = [ROOT / "docs" / f"{name}.md" for name in ("postgresql", "django", "redis")]
# These have a test of their own, beside their stack's.
RUN_ELSEWHERE = [
    ROOT / "docs" / f"{name}.md" for name in ("fastapi", "mysql", "psycopg_pool", "sqlalchemy")
] + [ROOT / "README.md"]


def snippets(page):
    """The blocks that are meant to be run."""
    return [code for excused, code in BLOCK.findall(page.read_text("utf-8")) if not excused]


def promised_output(snippet):
    """What the comments on its `print` calls say that they print."""
    return re.findall(r"print\(.*\)  # (.*)", snippet)
