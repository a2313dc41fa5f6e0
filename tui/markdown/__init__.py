"""Renders Markdown and plain text as lines of a given width.

Whatever a model writes, all of it is shown, and drawing it takes time in proportion to its length. To that end,
`pieces` cuts the text into pieces of limited size, `blocks` parses one piece, and `document` draws the blocks and keeps
the lines of the pieces that are finished.
"""

from tpuchat.tui.markdown.code import starts_code_block
from tpuchat.tui.markdown.document import Document, PlainText, code_blocks, plain_lines

__all__ = ["Document", "PlainText", "code_blocks", "plain_lines", "starts_code_block"]
