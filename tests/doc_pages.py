"""The README and the pages of docs/, taken apart."""

import re
from pathlib import Path
from urllib.parse import unquote

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
_MARKDOWN = MarkdownIt().enable("table")


class Page:
    def __init__(self, path):
        self.path, self.name, self.text = path, path.name, path.read_text(encoding="utf-8")
        self.tokens = _MARKDOWN.parse(self.text)
        self._inline = [child for token in self.tokens for child in token.children or ()]

    def __repr__(self):
        return self.name

    @property
    def blocks(self):
        """The language and the text of each block of code."""
        return [(token.info, token.content) for token in self.tokens if token.type in ("fence", "code_block")]

    def code(self, language):
        return [text for kind, text in self.blocks if kind == language]

    @property
    def spans(self):
        """The code within sentences and tables."""
        return [token.content for token in self._inline if token.type == "code_inline"]

    def column(self, title):
        """The code in each table's column of that title."""
        found, titles = [], []
        for before, token in zip(self.tokens, self.tokens[1:], strict=False):
            if token.type == "table_open":
                titles = []
            elif token.type == "tr_open":
                cells = iter(titles)
            elif before.type == "th_open":
                titles.append(token.content)
            elif before.type == "td_open" and next(cells) == title:
                found += [child.content for child in token.children if child.type == "code_inline"]
        return found

    @property
    def links(self):
        """The file and the anchor of each link or image within the repository."""
        targets = [token.attrs.get("href") or token.attrs.get("src") for token in self._inline]
        parts = [unquote(each).partition("#") for each in targets if each and "://" not in each]
        return [((self.path.parent / file).resolve() if file else self.path, at) for file, _, at in parts]

    @property
    def anchors(self):
        """As GitHub makes them."""
        found = []
        for before, token in zip(self.tokens, self.tokens[1:], strict=False):
            if before.type == "heading_open":
                title = "".join(child.content for child in token.children)
                found.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
        repeats = [found[:place].count(anchor) for place, anchor in enumerate(found)]
        return [
            f"{anchor}-{count}" if count else anchor for anchor, count in zip(found, repeats, strict=True)
        ]


PAGES = [Page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]
