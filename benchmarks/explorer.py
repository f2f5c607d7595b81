"""The explorer in Chromium: with 100,000 samples, and with ResNet-18 on Imagenette."""

import shutil
import threading
import time

import numpy as np
import torch
from common import arguments, seconds
from playwright.sync_api import sync_playwright

import pcx
from pcx import demo
from pcx.explore.server import Server

LASSO = """(canvas) => {
  const box = canvas.getBoundingClientRect();
  canvas.setPointerCapture = () => {};
  const at = (turn) => ({
    clientX: box.x + box.width * (0.5 + 0.35 * Math.cos(turn)),
    clientY: box.y + box.height * (0.5 + 0.45 * Math.sin(turn)),
  });
  canvas.dispatchEvent(new PointerEvent("pointerdown", at(0)));
  for (let turn = 0.1; turn < 6.2; turn += 0.1) {
    canvas.dispatchEvent(new PointerEvent("pointermove", at(turn)));
  }
  const start = performance.now();
  canvas.dispatchEvent(new PointerEvent("pointerup"));
  return new Promise((done) => requestAnimationFrame(() => done(performance.now() - start)));
}"""


def served(run):
    start = time.perf_counter()
    server = Server(run._session(None, None))
    print(f"  audit and start: {time.perf_counter() - start:.1f} s")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.address


def opening(page, address, selector):
    page.goto("about:blank")
    return seconds({"": lambda: (page.goto(address), page.wait_for_selector(selector))}, 1)[""]


def large(page, options):
    x, y = demo.load("train")
    layers = torch.nn.Flatten(), torch.nn.Linear(784, 48), torch.nn.ReLU(), torch.nn.Linear(48, 10)
    model = torch.nn.Sequential(*layers)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(len(x), (300, 64)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimiser.step()
    x = x.repeat(20, 1, 1, 1)
    x = (x + 0.25 * torch.randn_like(x)).clamp(0, 1)
    run = pcx.PCX(model, n_prototypes=1, progress=False).fit(x, y.repeat(20))
    print(f"{len(x):,} samples")
    address = served(run)
    print(f"  front page: {opening(page, address, 'h1'):.2f} s")
    print(f"  map and grid: {opening(page, f'{address}#/samples', '.cell img'):.2f} s")
    heaps, tools = [], page.context.new_cdp_session(page)
    for step in range(120):
        page.locator("main").evaluate(f"(main) => main.scrollTo(0, {15_000 * step})")
        page.wait_for_selector(".cell img")
        if step % 40 == 39:
            tools.send("HeapProfiler.collectGarbage")
            heaps.append(round(tools.send("Runtime.getHeapUsage")["usedSize"] / 1e6, 1))
    print(f"  memory after 40, 80 and 120 screens: {heaps} MB")
    page.locator("main").evaluate("(main) => main.scrollTo(0, 0)")
    print(f"  lasso: {page.locator('.lasso').evaluate(LASSO):.0f} ms")


def photos(page, options):
    model = pcx.load_model("timm/resnet18.tv_in1k")
    run = pcx.PCX(model, store=options.cache / "audit.h5", progress=False)
    run.fit(options.data / "imagenette/train")
    print(f"Imagenette\n  report: {run.report(options.cache).stat().st_size / 1e6:.1f} MB")
    address = served(run)
    rows = range(0, 1500, 150)
    times = [opening(page, f"{address}#/sample/{row}", ".maps .heat") for row in rows]
    print(f"  a sample's heatmaps: first {times[0]:.2f} s, then {np.median(times[1:]):.2f} s")


if __name__ == "__main__":
    options = arguments(__doc__, parts=["large", "photos"])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for part in options.parts:
            globals()[part](browser.new_page(), options)
