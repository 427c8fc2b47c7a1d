"""Reading the manual's blocks of code."""

import re


def blocks(page, language):
    pattern = rf"^```{language}\n(.*?)^```$"
    return re.findall(pattern, page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def files_in(page, language, ending):
    """The blocks whose first line is a comment with their file's name."""
    first_line = re.compile(rf"# (\S+\.{ending})$", re.MULTILINE)
    found = map(first_line.match, blocks(page, language))
    return [(match[1], match.string) for match in found if match]
