"""Cells in an agent's own kernel."""

import base64
from concurrent.futures import ThreadPoolExecutor

from osorch.host.mcp.bounds import MAX_REPLY_CHARACTERS
from tests.host.mcp.clients import Coordinator
from tests.projects import wait_until


def test_sessions_have_separate_variables(coordinator, shared_project):
    coordinator.cell("x = 41")
    assert coordinator.cell("print('next'); x + 1").text == "next\n42"
    assert "NameError" in Coordinator(shared_project).cell("x").text


def test_traceback_is_plain_text_and_survives_truncation(coordinator):
    reply = coordinator.cell("for n in range(200_000): print('\\x1b[31mline', n)\n1 / 0")
    assert reply.failed
    assert len(reply.text) <= MAX_REPLY_CHARACTERS
    assert "\x1b" not in reply.text
    for part in ("line 0\n", "characters left out", "line 199999\n", "ZeroDivisionError"):
        assert part in reply.text


def test_progress_bar_shows_its_final_state(coordinator):
    assert coordinator.cell("for n in range(101): print(f'\\r{n}%', end='')").text == "100%"


def test_figure_is_an_image_from_a_cell_and_from_a_file(coordinator):
    reply = coordinator.cell(
        "import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.savefig('f.png')"
    )
    artifact_id = coordinator.call("add_artifact", path="f.png").data["id"]
    for image_reply in (reply, coordinator.call("read_artifact", artifact_id=artifact_id)):
        [image] = image_reply.images
        assert image["mimeType"] == "image/png"
        assert base64.b64decode(image["data"]).startswith(b"\x89PNG")
    assert "f.png" in reply.text


def test_invalid_image_is_omitted(coordinator):
    reply = coordinator.cell("display({'image/png': 'bm90IGEgcGljdHVyZQ=='}, raw=True)")
    assert (reply.images, "not shown" in reply.text) == ([], True)


def test_long_cell_is_polled_and_interrupted_without_repeating(coordinator):
    coordinator.cell("import time; runs = 0")
    code = "runs += 1; print('begun', flush=True); time.sleep(600)"
    for _ in range(2):
        assert "still running" in coordinator.cell(code, timeout=0).text
    wait_until(lambda: "begun" in coordinator.call("poll_cell", timeout=0).text)
    assert "did nothing" in coordinator.cell("runs = 100", timeout=0.1).text
    assert "interrupted" in coordinator.call("poll_cell", interrupt=True).text
    assert coordinator.cell("runs").text == "1"


def test_cell_is_interrupted_while_its_kernel_starts(coordinator):
    coordinator.cell("import time; time.sleep(600)", timeout=0)
    assert "interrupted" in coordinator.call("poll_cell", interrupt=True).text


def test_concurrent_calls_get_their_own_replies(coordinator):
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda n: coordinator.cell(f"{n} * 2").text, range(8))
        assert list(replies) == [str(n * 2) for n in range(8)]


def test_dead_kernel_is_reported_and_replaced(coordinator):
    reply = coordinator.cell("import os; open('kept', 'w').close(); os._exit(3)")
    assert (reply.failed, "variables are gone" in reply.text) == (True, True)
    assert coordinator.cell("import os; os.path.exists('kept')").text == "True"
