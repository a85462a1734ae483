import re

from support import ROOT

# The options of Kitaru's CLI and of docker that messages mention, and cyclopts' own.
EXTERNAL_OPTIONS = {"--default", "--cohort-version", "--selector", "--build-arg", "--help"}


def test_every_option_that_the_source_names_exists():
    def find_options(text):
        return set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", text))

    packages = "api", "cli", "analysis", "render", "runs", "storage", "labels", "jev"
    paths = [path for package in packages for path in (ROOT / "src/kitaru_jev" / package).rglob("*.py")]
    named = find_options(" ".join(path.read_text() for path in paths))
    assert named - find_options((ROOT / "docs/reference.md").read_text()) == EXTERNAL_OPTIONS
