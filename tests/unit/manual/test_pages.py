"""Every link in the manual resolves, and a test runs every example."""

import re

import pytest

from local.install import PROJECT_ROOT
from tests.support.manual import PAGES, find_example_line, iter_code_blocks


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def list_links(page):
    matches = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in matches]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT_ROOT)))
def test_every_link_target_exists(page):
    for target, anchor in list_links(page):
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_the_readme_links_to_every_page():
    readme = PROJECT_ROOT / "README.md"
    assert set(PAGES) - {target for target, _ in list_links(readme)} == {readme}


def test_every_example_has_a_name_that_a_test_references():
    test_sources = "".join(file.read_text() for file in PROJECT_ROOT.glob("tests/**/*.py"))
    for page, (language, *options), text in iter_code_blocks():
        if language != "mermaid":
            assert options, f"Write name=... after the fence of this example in {page.name}:\n{text}"
            assert f'"{options[0].removeprefix("name=")}"' in test_sources, f"No test runs {options[0]} of {page.name}."


def test_ci_runs_the_readmes_test_command():
    make, target, *_ = find_example_line("first-commands", "make test").split()
    assert re.search(rf"\b{make} .*\b{target}$", (PROJECT_ROOT / ".ci/run").read_text(), re.MULTILINE)
