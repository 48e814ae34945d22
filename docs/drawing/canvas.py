"""What all figures share: their size, their colours and their measured numbers."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[2]

# Readers who are colour-blind can tell these apart.
BLUE, SKY, ORANGE, GREEN = "#0072b2", "#8ecdf0", "#f0b040", "#009e73"
RED, PINK, GREY, PALE = "#d55e00", "#e0a5c5", "#555555", "#eeeeee"

STYLE = {
    "font.size": 10,
    "savefig.dpi": 110,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "legend.frameon": False,
}


def canvas(height: float, rows: int = 1, columns: int = 1, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(8, height), layout="constrained")
    return figure, figure.subplots(rows, columns, **options)


def measured(name: str) -> Any:
    """What `python docs/measure.py NAME` last found."""
    return json.loads(Path(__file__).with_name("measured.json").read_text())[name]
