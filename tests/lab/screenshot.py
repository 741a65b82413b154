"""Generates docs/tree.png from a real run, whose agent follows a script.

Run `python -m tests.lab.screenshot`.
"""

import io
import os
import tempfile
from pathlib import Path

from causaldata import nhefs_complete
from PIL import Image
from playwright.sync_api import expect

from benchmarks.common import open_scratch_project
from tests.backends.scripted import ScriptedModel, build_backend_settings, call_tool, run_cell
from tests.conftest import PROVIDER_VARIABLE
from tests.lab.browser import (
    CHECKOUT,
    Lab,
    create_lab_server,
    expect_state,
    install_wheel,
    launch_chromium,
    locate_row,
)

CODE = {
    "crude": "data.groupby('qsmk').wt82_71.mean().diff()[1]",
    "adjusted": (
        "from statsmodels.formula.api import ols\n"
        "ols('wt82_71 ~ qsmk + age + wt71', data).fit().params['qsmk']"
    ),
    "bootstrap": (
        "import matplotlib.pyplot as plt\n\n"
        "def effect():\n"
        "    draw = data.sample(frac=1, replace=True)\n"
        "    means = draw.groupby('qsmk').wt82_71.mean()\n"
        "    return means[1] - means[0]\n\n"
        "plt.figure(figsize=(3.2, 2.4))\n"
        "plt.hist([effect() for _ in range(500)], bins=25)\n"
        "plt.xlabel('Weight gained by quitting (kg)')\n"
        "plt.savefig('draws.png', bbox_inches='tight')"
    ),
}
SETUP = f"""import osorch, pandas as pd
session, data = osorch.connect(), pd.read_csv("nhefs.csv")
nhefs = [session.add(data, name="data").id]
crude, adjusted, bootstrap = {tuple(CODE.values())}"""
DELEGATION = """results = session.delegate([
    {"name": "crude", "code": crude, "artifact_ids": nhefs},
    {"name": "adjusted", "code": adjusted, "artifact_ids": nhefs},
    {"name": "bootstrap", "code": bootstrap, "artifact_ids": nhefs},
    {"name": "audit", "task": "Check positivity, and compare with the literature.",
     "artifact_ids": nhefs, "budget": {"tokens": 2000}},
])"""
FETCH_REQUEST = {
    "name": "fetch-abstracts",
    "code": "from Bio import Entrez\nEntrez.esearch('pubmed', 'smoking cessation weight').read()",
    "permission_profile": "network",
}


def capture_screenshot(lab):
    lab.open_notebook("nhefs.ipynb", SETUP, DELEGATION)
    lab.wait_for_cell(lab.run_cell(0))
    lab.locate_cell(0).evaluate("cell => { cell.style.display = 'none' }")
    output, panel = lab.run_cell(1), lab.show_panel()
    expect_state(output, "fetch-abstracts", "waiting-permission")
    for name in CODE:
        expect_state(output, name, "completed")
    locate_row(panel, "bootstrap").click()
    panel.get_by_role("tab", name="Artifacts").click()
    panel.get_by_text("Where it came from").click()
    expect(panel).to_contain_text("Computed by")
    expect(panel.locator("img")).to_have_js_property("complete", True)
    lab.page.mouse.move(0, 0)
    return lab.page.screenshot(style=".Toastify { display: none }")


def main():
    for name in list(filter(PROVIDER_VARIABLE.match, os.environ)):
        del os.environ[name]
    with (
        tempfile.TemporaryDirectory() as directory,
        ScriptedModel() as model,
        launch_chromium() as browser,
    ):
        wheel = install_wheel(Path(directory))
        steps = iter(
            [
                run_cell("data.groupby('age').qsmk.mean().min()"),
                call_tool("delegate", requests=[FETCH_REQUEST]),
            ]
        )
        model.otherwise = lambda request: next(steps, "I will wait.")
        agents, keys = build_backend_settings("model", model)
        agents["model"] |= {"models": ["scripted"], "priority": 1}
        with open_scratch_project(agents=agents) as project:
            project.variables |= keys
            nhefs_complete.load_pandas().data.to_csv("nhefs.csv", index=False)
            with (
                create_lab_server(project, wheel) as server,
                Lab(browser, server, 1240, 740) as lab,
            ):
                image = Image.open(io.BytesIO(capture_screenshot(lab)))
    image.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(
        CHECKOUT / "docs/tree.png", optimize=True
    )


if __name__ == "__main__":
    main()
