"""The text of a help desk's HTML."""

import re
from html.parser import HTMLParser

from extractor.readers.content import placeholder

_LOOKS_LIKE_HTML = re.compile(r"\s*<(?:p|div|br|html|span|ul|ol|h\d|table)\b[^<>]*>", re.IGNORECASE)
_BLOCKS = frozenset("p div li ul ol tr table blockquote pre hr h1 h2 h3 h4 h5 h6".split())
_COMMENTS = re.compile(r"<!--.*?(?:-->|\Z)|<![^<>]*>", re.DOTALL)
_NOT_A_TAG = re.compile(r"<(?![^<>]*>)")
_INVISIBLE = frozenset({"script", "style", "title"})


def html_to_text(html: str) -> str:
    parser = _TextCollector()
    # Older versions of the parser raise on Outlook's marked sections, and take quadratic time on open tags.
    parser.feed(_NOT_A_TAG.sub("&lt;", _COMMENTS.sub("", html)))
    parser.close()
    lines = (line.rstrip() for line in "".join(parser.pieces).replace("\xa0", " ").split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def text_of(body: str) -> str:
    """The text of a field that holds HTML in some exports and plain text in others."""
    is_html = _LOOKS_LIKE_HTML.match(body) and body.rstrip().endswith(">")
    return html_to_text(body) if is_html else body.strip()


class _TextCollector(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._is_invisible = False
        self._is_preformatted = False
        self._link: tuple[str, int] | None = None
        """The open link's address, and the piece at which its text starts."""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._is_invisible = tag in _INVISIBLE
        self._is_preformatted |= tag == "pre"
        if tag in _BLOCKS:
            self._end_line()
        if tag == "a":
            self._link = dict(attrs).get("href") or "", len(self.pieces)
        elif tag == "img":
            self.pieces.append(placeholder("image", dict(attrs).get("alt")))
        elif mark := {"br": "\n", "li": "- "}.get(tag):
            self.pieces.append(mark)

    def handle_endtag(self, tag: str) -> None:
        self._is_invisible = False
        self._is_preformatted &= tag != "pre"
        if tag in _BLOCKS:
            self._end_line()
        elif tag in ("td", "th"):
            self.pieces.append(" ")
        elif tag == "a" and self._link:
            address, start = self._link
            self._link = None
            if address.startswith("http") and "".join(self.pieces[start:]).strip() not in address:
                self.pieces.append(f" ({address})")

    def handle_data(self, data: str) -> None:
        if not self._is_preformatted:
            data = re.sub(r"[ \t\r\n]+", " ", data)
            data = data.lstrip(" ") if self._is_at_line_start() else data
        if data and not self._is_invisible:
            self.pieces.append(data)

    def _is_at_line_start(self) -> bool:
        return not self.pieces or self.pieces[-1].endswith("\n") or self.pieces[-1] == "- "

    def _end_line(self) -> None:
        if not self._is_at_line_start():
            self.pieces.append("\n")
