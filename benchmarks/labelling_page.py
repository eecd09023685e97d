"""How long a rater waits for the next row of a large sheet: from the key to the first frame that shows it.

    python -m benchmarks.labelling_page [--rows 100000]

It needs playwright, and chromium on the PATH.
"""

import argparse
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from playwright.sync_api import Page, sync_playwright

LABELS = 60
READING_SECONDS = 0.3  # between labels, so that many of them meet a comparison that is still running
CONTEXT_WORDS, TEXT_WORDS = 150, 40
MODES = {"a draw": ["-k", str(LABELS + 1)], "a decision": ["--baseline", "a", "--candidate", "b", "--margin", "0.01"]}

TIME_ONE_KEY = """key => new Promise(resolve => {
    const start = performance.now();
    new MutationObserver((_, observer) => {
        observer.disconnect();
        requestAnimationFrame(() => resolve(performance.now() - start));
    }).observe(document.getElementById("texts"), { childList: true });
    document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
})"""


def make_sheet(rows: int) -> pd.DataFrame:
    """Make two equally good systems' answers, so that the comparison stays undecided."""
    rng = np.random.default_rng(0)
    words = np.array([f"word{number}" for number in range(100)], object)

    def texts(count: int, length: int) -> list[str]:
        return [" ".join(chosen) for chosen in rng.choice(words, (count, length))]

    questions = rows // 2
    columns = {
        "context": np.repeat(np.array(texts(questions, CONTEXT_WORDS), object), 2),
        "text": texts(2 * questions, TEXT_WORDS),
        "system": ["a", "b"] * questions,
        "judge": rng.integers(1, 6, 2 * questions),
    }
    return pd.DataFrame(columns)


def measure(tab: Page, sheet: Path, output: Path, flags: list[str]) -> tuple[float, list[float]]:
    """Return the seconds until the server listens, and the milliseconds until each next row."""
    command = [sys.executable, "-m", "ddbias_llm", "label", str(sheet), "--page", "--output", str(output)]
    command += ["--system-column", "system", "--scale", "1", "5", "--port", "0", *flags]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            link = re.findall(r"http\S+", server.stdout.readline())[0]
            seconds_to_start = time.perf_counter() - start
            tab.goto(link)
            tab.get_by_label("Your name").fill("rater 1")
            tab.keyboard.press("Enter")
            tab.wait_for_selector("#row")
            waits = []
            for label in np.random.default_rng(0).integers(1, 6, LABELS):
                time.sleep(READING_SECONDS)
                waits.append(tab.evaluate(TIME_ONE_KEY, str(label)))
        finally:
            server.kill()
    return seconds_to_start, waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    rows = parser.parse_args().rows
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        sheet = Path(folder) / "sheet.parquet"
        make_sheet(rows).to_parquet(sheet)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        print("| rows of | start | next row, median | 95th percentile | slowest |\n|---|---|---|---|---|")
        for mode, flags in MODES.items():
            seconds, waits = measure(browser.new_page(), sheet, Path(folder) / f"{mode}.jsonl", flags)
            figures = [f"{wait:.0f} ms" for wait in np.percentile(waits, [50, 95, 100])]
            print(f"| {mode} | {seconds:.1f} s | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
