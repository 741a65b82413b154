import hashlib
import os
import resource

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osorch.contracts.errors import InvalidRequest
from osorch.formats import files
from osorch.formats.filenames import check_filename
from osorch.formats.files import FileSource

NAMES = st.text("ab é.", min_size=1, max_size=3).filter(lambda name: name not in (".", ".."))
TREES = st.recursive(
    st.just({}),
    lambda subtrees: st.dictionaries(NAMES, subtrees | st.binary(max_size=3), max_size=3),
    max_leaves=6,
)


def write_tree(directory, tree):
    directory.mkdir()
    for name, content in tree.items():
        if isinstance(content, dict):
            write_tree(directory / name, content)
        else:
            (directory / name).write_bytes(content)
    return directory


def read_tree(path):
    if not path.is_dir():
        return path.read_bytes()
    return {member.name: read_tree(member) for member in path.iterdir()}


@pytest.fixture
def workspace(tmp_path):
    """A directory with a file, a FIFO, and a link to the sibling directory `outside`."""
    path = write_tree(tmp_path / "workspace", {"data": {"file": b"1"}})
    (path / "link").symlink_to(write_tree(tmp_path / "outside", {"secret": b"x"}))
    os.mkfifo(path / "pipe")
    return path


@given(first=TREES, second=TREES)
def test_trees_are_copied_and_have_equal_hashes_only_when_equal(tmp_path_factory, first, second):
    base = tmp_path_factory.mktemp("trees")

    content = files.hash_content(FileSource(write_tree(base / "first", first)), base / "copy")

    assert read_tree(base / "copy") == first
    assert files.hash_untrusted_path(base / "copy") == content.sha256
    second_content = files.hash_content(FileSource(write_tree(base / "second", second)))
    assert (second_content == content) == (first == second)


def test_directory_hash_has_the_published_format(tmp_path):
    tree = write_tree(tmp_path / "tree", {"a.b": b"", "a": {"z": b""}})
    empty = hashlib.sha256().hexdigest()
    listing = f"osorch folder\0folder a\0{empty} a/z\0{empty} a.b\0"

    assert files.hash_untrusted_path(tree) == hashlib.sha256(listing.encode()).hexdigest()


def test_only_the_untrusted_hash_covers_a_store_directory(tmp_path):
    tree = write_tree(tmp_path / "tree", {"file": b"1"})
    original = files.hash_untrusted_path(tree)

    write_tree(tree / ".osorch", {})

    assert files.hash_content(FileSource(tree)).sha256 == original
    assert files.hash_untrusted_path(tree) != original


@pytest.mark.parametrize(
    "path", ["link/secret", "../outside/secret", "{outside}/secret", "link", "pipe"]
)
def test_access_beneath_a_root_rejects_links_escapes_and_fifos(workspace, path):
    outside = workspace.with_name("outside")
    path = path.format(outside=outside)

    with pytest.raises((OSError, InvalidRequest)):
        files.hash_content(FileSource(path, workspace))
    with pytest.raises((OSError, InvalidRequest)):
        files.write_beneath(workspace, f"{path}/new", b"y")
    assert read_tree(outside) == {"secret": b"x"}


def test_the_root_itself_may_be_a_link(workspace):
    assert FileSource("secret", workspace / "link").read_bytes(1) == b"x"


@pytest.mark.parametrize("name", ["link", "pipe", "."])
@pytest.mark.parametrize("read", [files.open_regular_file, files.hash_untrusted_path])
def test_untrusted_reads_raise_os_error_for_special_files(workspace, read, name):
    with pytest.raises(OSError):
        read(workspace / name)


def test_walk_tree_lists_contents_first_and_follows_no_link(workspace):
    def list_names(subdirectory, should_descend=bool):
        entries = files.walk_tree(workspace, subdirectory, should_descend=should_descend)
        return [name for name, _, _ in entries]

    names = list_names("")

    assert sorted(names) == ["data", "data/file", "link", "pipe"]
    assert names.index("data/file") < names.index("data")
    assert "data/file" not in list_names("", lambda name: name != "data")
    assert [list_names(name) for name in ("data", "link", "missing")] == [["data/file"], [], []]


@pytest.mark.parametrize("name", ["", "/a", "a//b", "a/./b", "..", "a\0", "\udc80", "é" * 128])
def test_check_filename_rejects_unsafe_names(name):
    with pytest.raises(InvalidRequest):
        check_filename(name)


def test_remove_path_removes_a_tree_that_is_deeper_than_the_descriptor_limit(tmp_path):
    tmp_path.joinpath(*"d" * 400).mkdir(parents=True)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (300, hard_limit))
    try:
        files.remove_path(tmp_path / "d")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))

    assert not os.listdir(tmp_path)
