"""The Python blocks of each page run in order. A text block right after one holds what it prints or raises.

With UPDATE_DOCS=1 those text blocks are written instead of compared.
"""

import contextlib
import io
import linecache
import os
import re
from pathlib import Path

import pytest

import compiled_grad as cg

ROOT = Path(__file__).parent.parent
TESTED_ELSEWHERE = ("command-line.md", "deployment.md", "libraries.md")  # they mix Python with the shell
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]
BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```\n)?", re.DOTALL | re.MULTILINE
)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in TESTED_ELSEWHERE], ids=lambda page: page.name
)
def test_the_code_runs_and_prints_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "example"}

    def with_fresh_output(block):
        code, printed = block["code"], io.StringIO()
        monkeypatch.setitem(
            linecache.cache, "example.py", (len(code), None, code.splitlines(True), "example.py")
        )
        with contextlib.redirect_stdout(printed):
            try:
                exec(compile(code, "example.py", "exec"), scope)
            except cg.Error as error:
                if block["output"] is None:
                    raise
                print(error)
        assert block["output"] is None or printed.getvalue(), f"this has nothing to show:\n{code}"
        return (
            block[0]
            if block["output"] is None
            else f"```python\n{code}```\n\n```text\n{printed.getvalue()}```\n"
        )

    fresh = BLOCK.sub(with_fresh_output, page.read_text())
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(fresh)
    assert fresh == page.read_text()


def test_the_readme_lists_every_page_and_no_link_is_broken():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert all(f"(docs/{page.name})" in (ROOT / "README.md").read_text() for page in ROOT.glob("docs/*.md"))
