"""The documentation's snippets run, and its links lead somewhere."""

import re

import pytest

from tests.support.pages import NEED_SERVERS, ROOT, RUN_ELSEWHERE, promised_output, snippets
from tests.support.threads import run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "snippet",
    [
        pytest.param(snippet, id=f"{page.stem}-{number}")
        for page in PAGES
        if page not in NEED_SERVERS + RUN_ELSEWHERE
        for number, snippet in enumerate(snippets(page), 1)
    ],
)
def test_a_snippet_runs_and_prints_what_its_comments_say(snippet, tmp_path):
    printed = run_script(snippet, cwd=tmp_path).splitlines()
    assert set(promised_output(snippet)) <= set(printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_that_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
