import re

import pytest
import yaml
from support.manual import ROOT, blocks
from support.wire import Echo

from envelopes._tensors.settings import Settings
from envelopes.testing import LocalModel

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


# The other pages' examples need a server, and run with the tests of their subjects.
@pytest.mark.parametrize("page", ["handlers", "dialects", "schemas", "pipelines", "tables"])
def test_examples_run(page):
    examples = blocks(f"docs/{page}.md", "python")
    assert examples
    for example in examples:
        exec(compile(example, page, "exec"), {"__name__": page})


def test_the_declared_schema_loads():
    (example,) = blocks("docs/schemas.md", "yaml")
    assert LocalModel(Echo, config=yaml.safe_load(example)).send({"instances": [[1]]}).status == 400


def test_every_setting_is_documented():
    page = (ROOT / "docs/limits.md").read_text()
    assert [name for name in vars(Settings()) if f"| `{name}` |" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
