"""The tutorial runs, the generated pages are fresh, and the links lead somewhere."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from running import PATIENCE_S

from rlpipe.spec.config import StopConfig

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("launchers/*.md")])
AFTER_THE_TUTORIAL = """
assert evaluation["mean"] > 0.8, "the first run has not learnt"
assert policy_score > 0.9 and onnx_score == policy_score
assert "streak" in result.metrics and 5_000 < result.metrics["num_env_steps_sampled_lifetime"] < 100_000
assert result.metrics["schedules/lr"] < 2e-3
"""


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_of(page, after=""):
    """Each relative link's file and anchor, from the first place that reads `after`."""
    prose = prose_of(page)
    prose = re.sub(r"`[^`\n]*`", "", prose[prose.index(after) :])
    for target in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_tutorial_runs_as_it_stands_and_learns():
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL | re.MULTILINE)
    Path("tutorial.py").write_text("\n".join([*blocks, AFTER_THE_TUTORIAL]))
    ran = subprocess.run([sys.executable, "tutorial.py"], capture_output=True, text=True, timeout=PATIENCE_S)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert ran.stderr.count("warning:") == ran.stderr.count("too few to have learnt much") == 1


def test_the_reference_is_fresh_and_every_public_name_has_a_docstring():
    script = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run `make docs`"


def test_the_settings_page_is_fresh_and_every_key_has_a_meaning():
    script = runpy.run_path(str(ROOT / "docs/make_settings.py"))
    assert script["PAGE"].read_text() == script["render"](), "run `make docs`"


def test_a_key_without_a_meaning_and_a_meaning_without_a_key_are_refused():
    class Unexplained(StopConfig):
        episodes: int

    class Outdated(StopConfig):
        """Limits.

        Attributes:
            episodes: A key that is gone.
        """

    keys_of = runpy.run_path(str(ROOT / "docs/make_settings.py"))["keys_of"]
    with pytest.raises(ValueError, match=r"stop\.episodes has no meaning"):
        keys_of(Unexplained, "stop.")
    with pytest.raises(ValueError, match="episodes, which is no key"):
        keys_of(Outdated, "stop.")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for path, anchor in links_of(page):
        assert path.exists()
        assert not anchor or anchor in anchors_of(path), f"{path.name} has no #{anchor}"


def test_the_pages_that_messages_and_comments_name_exist():
    sources = [*ROOT.glob("rlpipe/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("conf/**/*.yaml")]
    named = {link for file in sources for link in re.findall(r"(docs/[\w/-]+\.md)(?:#([\w-]+))?", file.read_text())}
    assert named
    for path, anchor in named:
        assert (ROOT / path).exists()
        assert not anchor or anchor in anchors_of(ROOT / path), f"{path} has no #{anchor}"


def test_the_index_in_the_readme_lists_every_page_once():
    listed = [path for path, _ in links_of(ROOT / "README.md", after="## Documentation")]
    assert sorted(path for path in listed if path.parent != ROOT) == sorted(ROOT.glob("docs/**/*.md"))
