"""A Markdown extension that turns TeX into MathML, so that the site needs no script or font.

It reads the two forms that git hosts render too: a fence marked `math`, and $`code`$ in a line.
"""

import re

from latex2mathml.converter import convert
from markdown import Extension, Markdown
from markdown.inlinepatterns import InlineProcessor
from markdown.preprocessors import Preprocessor


def mathml(tex: str, display: str) -> str:
    # As in TeX, a displayed formula has its limits below the operator.
    limits = r"\\\1\\limits_" if display == "block" else r"\\\1_"
    tex = re.sub(r"\\(max|min|lim|sum)_", limits, tex)
    # A prime is raised already, and browsers shrink one in a superscript to a speck.
    result = convert(tex.replace("'", "′"), display=display)
    # The converter passes a command that it does not know through as text.
    if unknown := re.search(r"\\\w*", result):
        raise ValueError(f"unknown command {unknown[0]} in the formula {tex!r}")
    return result


class Displayed(Preprocessor):
    def run(self, lines: list[str]) -> list[str]:
        def stored(fence: re.Match) -> str:
            return self.md.htmlStash.store(f'<p class="formula">{mathml(fence[1], "block")}</p>')

        text = re.sub(r"^```math\n(.*?)^```$", stored, "\n".join(lines), flags=re.M | re.S)
        return text.split("\n")


class Inline(InlineProcessor):
    def handleMatch(self, match: re.Match, data: str) -> tuple[str, int, int]:
        return self.md.htmlStash.store(mathml(match[1], "inline")), *match.span()


class Formulas(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        # Each goes just before the reader of ordinary code.
        md.preprocessors.register(Displayed(md), "displayed_formula", 26)
        md.inlinePatterns.register(Inline(r"\$`([^`]+)`\$", md), "inline_formula", 191)


makeExtension = Formulas
