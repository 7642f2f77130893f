"""A reader opens a lesson in JupyterLab, runs it, and drags a slider."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import pytest

from kernelbook.notebooks import _lessons
from tests.notebooks.needs import need, need_modules

pytestmark = pytest.mark.browser

PATIENCE = 180  # seconds: a limit for a hang, and no claim about speed
SETTINGS = {
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},  # or cells off the screen are not in the page
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


@pytest.fixture
def page():
    need_modules("jupyterlab", "ipywidgets", "playwright")
    need(shutil.which("chromium"), "chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(PATIENCE * 1000)
        yield page
        browser.close()


@pytest.fixture
def lesson_url(tmp_path):
    """The roofline lesson, in a JupyterLab of its own that knows nothing of the user's settings."""
    lesson = copy_without_measurements(*_lessons.find(["01_roofline"]), tmp_path)
    folders = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    for name, values in SETTINGS.items():
        file = tmp_path / "CONFIG" / "lab" / "user-settings" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    token = secrets.token_hex()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--LabApp.extension_manager=readonly"]  # the default one asks a package index for its list
    server = subprocess.Popen(command, cwd=tmp_path, env=os.environ | folders | {"JUPYTER_TOKEN": token})
    try:
        yield f"{address(server, tmp_path / 'RUNTIME')}lab/tree/{lesson.name}?token={token}"
    finally:
        server.terminate()
        server.wait(PATIENCE)


def copy_without_measurements(lesson, folder):
    """They take most of the time, and have no sliders. The first live cell stays, because it has the imports."""
    notebook = json.loads(lesson.read_text(encoding="utf-8"))
    _, *measuring = (cell for cell in notebook["cells"] if "live" in cell["metadata"].get("tags", ()))
    notebook["cells"] = [cell for cell in notebook["cells"] if cell not in measuring]
    (folder / lesson.name).write_text(json.dumps(notebook))
    return folder / lesson.name


def address(server, runtime):
    """A server writes its address to a file once it has a port."""
    for _ in range(PATIENCE * 10):
        assert server.poll() is None, "JupyterLab stopped"
        for file in runtime.glob("jpserver-*.json"):
            if (text := file.read_text()).endswith("}"):
                return json.loads(text)["url"]
        time.sleep(0.1)
    pytest.fail("JupyterLab did not start")


def test_dragging_a_slider_changes_the_picture(page, lesson_url):
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE * 1000)
    page.goto(lesson_url)
    cell = page.locator(".jp-CodeCell", has_text="def linear_layer")
    expect(cell.locator(".jp-OutputArea img")).to_have_count(1)  # the saved picture, before anything has run
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")

    cell.locator(".jp-InputPrompt").click()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
    expect(page.locator(".jp-CodeCell", has_text="def tiled_product").locator(".widget-slider")).to_have_count(4)
    expect(page.locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_count(0)

    slider, picture = cell.locator(".widget-slider", has_text="tokens"), cell.locator("img.widget-image")
    expect(cell.locator(".jp-OutputArea img")).to_have_count(1)  # the live picture has replaced it, not joined it
    before, address_before = picture.screenshot(), picture.get_attribute("src")
    track = slider.locator(".noUi-base")
    end = {"x": track.bounding_box()["width"] - 1, "y": 1}
    slider.locator(".noUi-handle").drag_to(track, target_position=end, force=True)

    expect(slider.locator(".widget-readout")).to_have_text("16384")
    expect(picture).not_to_have_attribute("src", address_before)
    assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    assert picture.screenshot() != before
