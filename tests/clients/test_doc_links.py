"""Whatever the docs point to exists, and so does every page that the code points to."""

import re
import subprocess
from pathlib import Path

import pytest
from harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
# Only these folders start a repository path. Others, such as target/, are built or belong to a model.
PATH = re.compile(
    r"(?<![\w./-])(?:\.ci|benchmarks|crates|deploy|docs|helm|kernels|proto|scripts|services|tests)/[\w./@*-]*"
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page: Path) -> str:
    return FENCED.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> list[tuple[Path, str]]:
    """The file and the anchor of each relative link."""
    found = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


@each_page
def test_links_and_anchors_exist(page: Path) -> None:
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@each_page
def test_repository_paths_exist(page: Path) -> None:
    code = FENCED.findall(page.read_text()) + re.findall(r"`([^`]+)`", prose(page))
    paths = {path for text in code for path in PATH.findall(text)}
    assert [path for path in sorted(paths) if not any(ROOT.glob(path))] == []


def test_the_readme_lists_every_page() -> None:
    listed = {target for target, _ in links(ROOT / "README.md")}
    assert [page for page in PAGES[1:] if page not in listed] == []


def test_pages_named_outside_the_docs_exist() -> None:
    command = ["git", "grep", "-hoE", r"\bdocs/[a-z/-]+\.md", "--", ":!*.md"]
    named = set(subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split())
    assert [path for path in sorted(named) if not (ROOT / path).exists()] == []
