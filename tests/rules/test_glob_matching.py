import pytest
from hypothesis import given
from hypothesis import strategies as st

from osorch.rules.output_globs import match_glob


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        ("*.csv", ".é\n.csv", "d/a.csv"),
        ("**.csv", "d/e/a.csv", "a.tsv"),
        ("./figs/**", "figs/d/a.png", "other/a.png"),
        ("[run-id].txt", "[run-id].txt", "run-id.txt"),
        ("fit[!0-4].npy", "fit5.npy", "fit4.npy"),
        ("*a" * 100 + "b", "a" * 250 + "b", "a" * 250),
        ("**/a/" * 40 + "b", "a/" * 99 + "b", "a/" * 99 + "c"),
    ],
    ids=lambda text: text[:20],
)
@pytest.mark.timeout(30)
def test_glob_matches_without_backtracking(pattern, matching, other):
    assert match_glob(pattern, matching) and not match_glob(pattern, other)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tree")
    files = {"ab", "ba", "a/aa", "a/b/a", "a/b/b/ab", "b/a/b", "b/b"}
    for name in files:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory, files


SEGMENTS = st.sampled_from(["a", "b", "*", "?", "a*", "*b", "[ab]", "[!a]*", "??"])


@given(st.lists(SEGMENTS | st.just("**"), max_size=3), SEGMENTS)
def test_glob_matches_the_same_files_as_pathlib(tree, parents, name):
    (directory, files), pattern = tree, "/".join([*parents, name])

    expected = {str(path.relative_to(directory)) for path in directory.glob(pattern)}

    assert {file for file in files if match_glob(pattern, file)} == expected & files
