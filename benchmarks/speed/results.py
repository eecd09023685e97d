"""The page of results, in which each speed benchmark keeps a section of its own."""

import re
from pathlib import Path

RESULTS = Path(__file__).parents[1] / "results" / "speed.md"
FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_bf16", "amx_int8")


def describe_cpu() -> str:
    described = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", described)
    present = ", ".join(feature for feature in FEATURES if feature in described.split())
    return f"The CPU is {name[1] if name else 'unnamed'}, with {present or 'none of the usual x86 extensions'}."


def write_section(heading: str, *paragraphs: str) -> None:
    """Print a section, and put it on the page in place of the one with this heading."""
    page = RESULTS.read_text() if RESULTS.exists() else "# Speed and precision on a CPU\n"
    title, *sections = (part.strip() for part in page.split("\n## "))
    by_heading = {section.partition("\n")[0]: section for section in sections}
    by_heading[heading] = "\n\n".join([heading, *paragraphs]).strip()
    print(by_heading[heading])
    RESULTS.write_text("\n\n## ".join([title, *by_heading.values()]) + "\n")
