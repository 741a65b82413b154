import shutil

from tests.projects import Project, is_alive, wait_until

BLOCKING_CODE = "import subprocess; subprocess.run(['sleep', '619'])"


def get_nodes_by_name(session):
    return {node["name"]: node for node in session.call("tree", root_id=session.id)["nodes"][1:]}


def test_tree_is_recovered_and_no_process_survives_a_killed_host(project):
    project.configure(max_running=2)
    session = project.connect()
    done, _ = session.delegate(
        [
            {"name": "done", "code": "open('f.txt', 'w').write('kept')"},
            {"name": "failed", "code": "1 / 0"},
        ]
    )
    session.delegate(
        [
            {"name": "confined", "code": BLOCKING_CODE},
            {"name": "networked", "code": BLOCKING_CODE, "permission_profile": "network"},
            {"name": "queued", "code": "7"},
        ],
        wait=False,
    )
    wait_until(lambda: len(project.find_processes("sleep", "619")) == 2)
    before = get_nodes_by_name(session)

    descendants = project.kill_host()

    wait_until(lambda: not any(map(is_alive, descendants)))
    assert session.collect("queued").structured_output == 7
    wait_until(lambda: project.find_processes("sleep", "619"))
    after = get_nodes_by_name(session)
    assert [node["id"] for node in after.values()] == [node["id"] for node in before.values()]
    assert {name: (node["state"], node["restarts"]) for name, node in after.items()} == {
        "done": ("completed", 0),
        "failed": ("failed", 0),
        "confined": ("running", 1),
        "networked": ("waiting-user", 1),
        "queued": ("completed", 0),
    }
    assert session.collect(done).artifacts["f.txt"].load() == "kept"
    [item] = session.pending()
    session.deny(item)
    assert session.collect("networked").failure == "denied"


def test_restarted_parent_finds_its_earlier_children(project):
    code = """
import osorch
me = osorch.connect()
draws = [me.delegate({'code': 'import random; random.random()'}).value for _ in range(2)]
me.messages(timeout=None)
draws
"""
    session = project.connect()
    parent = session.delegate({"code": code}, wait=False)
    wait_until(lambda: sum(node["collected"] for node in get_nodes_by_name(session).values()) == 2)

    project.kill_host()
    session.call("status")
    session.send_message(parent, "go on")

    assert len(set(session.collect(parent).structured_output)) == 2
    assert len(get_nodes_by_name(session)) == 3


def test_copied_project_retains_results_and_starts_nothing(project, tmp_path):
    session = project.connect()
    done = session.delegate({"name": "done", "code": "open('f.txt', 'w').write('kept')"})
    session.delegate({"name": "unfinished", "code": BLOCKING_CODE}, wait=False)
    wait_until(lambda: project.find_processes("sleep", "619"))
    (tmp_path / "other").mkdir()

    with Project(tmp_path / "other") as copy:
        shutil.copytree(project.path, copy.path, dirs_exist_ok=True, symlinks=True)
        copied_session = copy.connect(session_id=session.id)

        artifact = copied_session.collect(done.child_session_id).artifacts["f.txt"]
        assert (artifact.load(), str(artifact.path).startswith(str(copy.path))) == ("kept", True)
        assert copied_session.collect("unfinished").failure == "interrupted"
        assert get_nodes_by_name(session)["unfinished"]["state"] == "running"
