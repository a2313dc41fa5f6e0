"""A file that is not text is called what it is."""

import gzip

import pytest

from tests.support.driving import refusal
from tpuchat import files


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "Images are not supported"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF" + bytes(200), "Images are not supported"),  # It is over the limit too.
        (b"GIF89a\n\0\n\0", "Images are not supported"),
        (b"RIFF\n\0\0\0WEBP", "Images are not supported"),
        (b"\0\0\0\x18ftypmp42", "Audio and video are not supported"),
        (b"%PDF-1.7\n", "pdftotext"),
        (gzip.compress(b"text", mtime=0), "is an archive"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "is a file of tensors"),
        (b"caf\xe9", "saved as UTF-8"),
    ],
)
def test_a_binary_file_is_refused_by_its_kind(tmp_path, data, advice):
    (tmp_path / "file").write_bytes(data)
    assert advice in refusal(files.read_text, tmp_path / "file", limit=100)


@pytest.mark.parametrize("text", ["GIF89a is a format", "ID3 tags", "PK", "%PDF-1.7 begins a PDF", "GGUF files"])
def test_text_that_begins_like_one_is_read(tmp_path, text):
    (tmp_path / "x.png").write_text(text)
    assert files.read_text(tmp_path / "x.png") == text
