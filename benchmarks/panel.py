"""The side panel in JupyterLab, in Chromium, as one run grows."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.common import build_row, open_scratch_project
from tests.lab.browser import Lab, create_lab_server, install_wheel, launch_chromium
from tests.lab.study import ENDLESS

SIZES = (100, 1000, 5000, 10_000)
CHANGES = 9
FRAMES = 240

# Resolves to the time at which the first frame with such an element has been drawn.
WAIT_FOR_FRAME = """selector => new Promise(resolve => {
  const poll = () => document.querySelector(selector)
    ? setTimeout(() => resolve(Date.now() / 1000))
    : requestAnimationFrame(poll);
  requestAnimationFrame(poll);
})"""
FIRST_PAINT = f"""async size => {{
  const start = Date.now() / 1000;
  jupyterapp.commands.execute('osorch:show-panel');
  return await ({WAIT_FOR_FRAME})(`#osorch-panel [data-state][aria-setsize="${{size}}"]`) - start;
}}"""
SCROLL = """async frames => {
  const tree = document.querySelector('#osorch-panel [role=tree]');
  const times = [];
  while (times.length <= frames) {
    times.push(await new Promise(requestAnimationFrame));
    const range = tree.scrollHeight - tree.clientHeight;
    tree.scrollTop = (times.length * tree.clientHeight / 4) % range;
  }
  tree.scrollTop = 0;
  return times.slice(1).map((time, index) => (time - times[index]) / 1000);
}"""


def time_stop_display(lab, session, child, position):
    """Return the seconds from the host's recorded end time to the frame that displays it."""
    selector = f"#osorch-panel [data-state=cancelled][aria-posinset='{position}']"
    lab.page.evaluate(f"selector => void (window.drawn = ({WAIT_FOR_FRAME})(selector))", selector)
    session.stop_child(child)
    drawn_time = lab.page.evaluate("drawn")
    return drawn_time - session.call("show", session=child.id)["node"]["ended"]


def measure_size(browser, server, session, children, size):
    """One child runs and the others queue, so that the view alone is timed."""
    while len(children) < size:
        children += session.delegate(
            [{"code": ENDLESS}] * min(size - len(children), 500), wait=False
        )
    first_index = SIZES.index(size) * CHANGES + 1
    with Lab(browser, server) as lab:
        paint_seconds = lab.page.evaluate(FIRST_PAINT, size)
        frames = lab.page.evaluate(SCROLL, FRAMES)
        lab.panel.get_by_role("treeitem").first.wait_for()
        lab.panel.get_by_role("tree").evaluate(
            "(tree, rows) => tree.scrollTo(0, rows * tree.querySelector('.os-row').offsetHeight)",
            first_index,
        )
        changes = []
        for index in range(first_index, first_index + CHANGES):
            lab.page.wait_for_timeout(600)  # Let the view become idle before each change.
            changes.append(time_stop_display(lab, session, children[index], index + 1))
    times = {
        "first paint": paint_seconds,
        "scroll, median frame": statistics.median(frames),
        "scroll, 95th percentile frame": statistics.quantiles(frames, n=20)[-1],
        "show a change, median": statistics.median(changes),
        "show a change, slowest": max(changes),
    }
    return [
        build_row(f"panel: {work}, {size:,} children", seconds) for work, seconds in times.items()
    ]


def run_benchmark():
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        wheel = install_wheel(Path(directory))
        with (
            open_scratch_project(max_running=1) as project,
            create_lab_server(project, wheel) as server,
            project.connect() as session,
        ):
            children = []
            return [
                row
                for size in SIZES
                for row in measure_size(browser, server, session, children, size)
            ]
