import re

import pytest

from qwen_lesion import run, verify
from tests.tiny import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("*/README.md"))]


@pytest.mark.parametrize(("program", "page"), [(run, "running"), (verify, "verifying")])
def test_a_programs_page_has_all_its_options(program, page, capsys):
    with pytest.raises(SystemExit):
        program.main(["--help"])
    options = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    text = (ROOT / "docs" / f"{page}.md").read_text("utf-8")
    assert len(options) > 10 and options <= set(re.findall(r"--[a-z-]+", text))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.parent.name[0] != "."], ids=lambda p: str(p.relative_to(ROOT))
)
def test_every_link_within_the_project_leads_to_a_file(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
