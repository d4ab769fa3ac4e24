"""Text is read as any editor saves it, and files are written atomically."""

import codecs
import os
import stat

import pytest

from polyacc import files

ENCODINGS = {
    "utf-8": b"",
    "utf-8-sig": b"",
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "cp1252": b"",
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("ending", ["", "\x1a"])
def test_text_in_each_encoding(encoding, line_end, ending):
    """Short texts with few letters outside ASCII are those that a statistical guess gets wrong."""
    texts = ["a", "é\n", "größe € \u2013 “x”\nend\n", "# à coding: latin-1\n", '<?xml encoding="koi8-r"?> é']
    if encoding != "cp1252":
        texts += ["Δt 温度 😀 шаг\n", "Ã©", "a # \0\n"]
    for text in texts:
        assert files.decoded(ENCODINGS[encoding] + (text.replace("\n", line_end) + ending).encode(encoding)) == text


def test_bytes_that_are_no_text_are_decoded_without_a_log_message(caplog):
    assert len(files.decoded(b"\x81\0\x90")) == 3 and files.decoded(b"") == ""
    assert not caplog.records


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    files.write(path := tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt), files.writing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["file"] and path.read_text() == "old"


@pytest.mark.parametrize("sync", [True, False])
def test_a_write_follows_links_and_keeps_permissions(tmp_path, sync):
    (path := tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(path)
    files.write(link, "é", sync=sync)
    assert link.is_symlink() and path.read_bytes() == "é".encode() and stat.S_IMODE(path.stat().st_mode) == 0o600
