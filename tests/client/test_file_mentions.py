"""Which files the root's code may have read."""

import pytest

from osorch.client.file_mentions import FileMentions


@pytest.mark.parametrize(
    ("code", "is_read"),
    [
        ("def make(path, n): sample(n).to_csv(path)\nmake('a.csv', 3)", False),
        ("def put(*, name): p = Path(name); p.touch(); return p\nput(name='a.csv')", False),
        ("def load(name): p = Path(name); q = p; return scan(q)\nload('a.csv')", True),
        ("def load(name): return scan(name)\ndef twice(n): load(n)\ntwice('a.csv')", True),
        ("def same(name): return name\nscan(same('a.csv'))", True),
        ("def same(name): return name\npath = same('a.csv')\nscan(path)", True),
        ("def copy(new, old): scan(old).save(new)\ncopy(*['b.csv'], 'a.csv')", True),
        ("@logged\ndef make(path): pass\nmake('a.csv')", True),
        ("def give(name): return session.add(name)\nuse(give('a.csv'))", False),
        ("unknown('a.csv')", True),
    ],
)
def test_file_counts_as_read_unless_the_code_shows_otherwise(tmp_path, monkeypatch, code, is_read):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").touch()
    mentions = FileMentions()

    mentions.scan_source(code)

    assert list(mentions.find_read_files([])) == ["a.csv"] * is_read
