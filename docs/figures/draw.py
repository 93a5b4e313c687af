"""Run each guide's examples, and keep the last figure that they draw."""

import re
from pathlib import Path

import matplotlib
from matplotlib import pyplot

matplotlib.use("Agg")
HERE = Path(__file__).parent

for name in ("clusters", "curves", "thresholds", "explore"):
    page = (HERE.parent / "guide" / f"{name}.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    pyplot.savefig(HERE / f"{name}.png", dpi=110, metadata={"Software": None})
    pyplot.close("all")
