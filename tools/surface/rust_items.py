"""Lists every public item's declaration, one on each line, from rustdoc's pages."""

import html
import re
import sys
from pathlib import Path

DECLARATION = re.compile(
    r'<pre class="rust item-decl">(.*?)</pre>'
    r'|<h[34] class="code-header">(.*?)</h[34]>'
    r'|<span id="structfield[^>]*>(.*?)</span>',
    re.DOTALL,
)


def plain(markup: str) -> str:
    text = html.unescape(re.sub(r"<[^>]*>", "", markup.replace('<div class="where">', " ")))
    return " ".join(text.replace("§", "").replace("ⓘ", "").split())


def declarations(page: str) -> list[str]:
    """A page's own declaration and members, and the traits that it implements by hand."""
    own, _, rest = page.partition('<h2 id="trait-implementations"')
    own = re.split('<h2 id="(?:synthetic-impl|blanket-impl|deref-methods|implementors)', own)[0]
    found = [plain("".join(groups)) for groups in DECLARATION.findall(own)]
    # Members have lines of their own, so that adding one changes no other line.
    heads = [text.split(" {")[0] for text in found if not text.startswith("impl")]
    implemented = rest.partition('<h2 id="blanket-impl')[0]
    traits = map(plain, re.findall('<h3 class="code-header">(.*?)</h3>', implemented, re.DOTALL))
    return heads + [text for text in traits if not re.search("Freeze|Unpin|UnwindSafe", text)]


def main() -> None:
    root = Path(sys.argv[1])
    pages = re.findall(r'<li><a href="([^"#]*\.html)"', (root / "all.html").read_text())
    lines = {
        f"{re.sub(r'[a-z]+[.]([^.]*)[.]html', lambda m: m[1], page).replace('/', '::')}: {text}"
        for page in pages
        for text in declarations((root / page).read_text())
    }
    print("\n".join(sorted(lines)))


if __name__ == "__main__":
    main()
