import random

from gridmanager.cli import tail


def test_the_last_lines_are_found_with_few_reads(monkeypatch):
    monkeypatch.setattr(tail, "PEEK_BYTES", 16)
    dice = random.Random(1)
    for size in (*range(70), 100_000, 131_072):
        text, reads = bytes(dice.choices(b"ab\n", k=size)), []

        def read(offset, text=text, reads=reads):
            reads.append(offset)
            return text[offset : offset + 16]

        for lines in (0, 1, 2, 30):
            reads.clear()
            wanted = text.splitlines(keepends=True)[-lines:] if lines else []
            assert text[tail.start_of_tail(read, lines) :] == b"".join(wanted)
            assert len(reads) < 45
