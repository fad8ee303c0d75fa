"""MkDocs hooks that add the README, the changelog and the examples to the site.

Links in the manual are paths in the repository, so that they work wherever the source is read. MkDocs sees only
`docs/`, so each file outside it gets a page here, and each link is rewritten to lead to its target's page.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
EXAMPLES = {f"examples/{path.name}": f"examples/{path.stem}.md" for path in sorted(ROOT.glob("examples/*.py"))}
NOTEBOOKS = {f"examples/{path.name}": f"examples/{path.name}" for path in ROOT.glob("examples/*.ipynb")}
# The path in the site, by the path in the repository.
OUTSIDE = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
OUTSIDE |= EXAMPLES | NOTEBOOKS
# Code is matched too, so that something like `f[0](x)` in it is not taken for a link.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?P<target>[^):#\s]+)(?=[#)])", re.DOTALL)


def on_config(config: MkDocsConfig) -> None:
    section = next(entry["Examples"] for entry in config.nav if isinstance(entry, dict) and "Examples" in entry)
    section[:] = EXAMPLES.values()


def on_files(files: Files, config: MkDocsConfig) -> None:
    for source, path in OUTSIDE.items():
        text = (ROOT / source).read_text("utf-8")
        if source in EXAMPLES:
            text = f"---\nhide: [toc]\n---\n# {Path(source).name}\n\n```python\n{text}```\n"
        files.append(File.generated(config, path, content=text))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    here = page.file.src_uri
    source = next((source for source, path in OUTSIDE.items() if path == here), f"docs/{here}")

    def rewrite(match: re.Match[str]) -> str:
        if match["target"] is None:
            return match[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), match["target"]))
        return "](" + posixpath.relpath(OUTSIDE.get(target, target.removeprefix("docs/")), posixpath.dirname(here))

    return CODE_OR_LINK.sub(rewrite, markdown)
