"""Draws the kernels' times beside their peers'."""

import importlib
from collections.abc import Mapping
from pathlib import Path

#: For each contestant, the seconds of one product and the error of its result, if it has one.
Results = Mapping[str, tuple[float, float | None]]

_OWN, _PEER, _LIMIT = "#c2571a", "#8a97a6", "#d3d8de"
#: A bar is cut off at this many times Husk's, so that the close ones can be told apart.
_LONGEST = 5


def draw(panels: Mapping[str, Results], title: str, path: Path) -> None:
    matplotlib = importlib.import_module("matplotlib")
    figure = importlib.import_module("matplotlib.figure").Figure((13, 3.8), layout="constrained")
    names = list(dict.fromkeys(name for results in panels.values() for name in results))
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (label, results) in zip(all_axes, panels.items(), strict=True):
        limit = _LONGEST * results["Husk"][0] * 1e3
        for name, (seconds, error) in results.items():
            place, length = names.index(name), min(seconds * 1e3, limit)
            color = _LIMIT if error is None else _OWN if name.startswith("Husk") else _PEER
            axes.barh(place, length, color=color)
            text = f" {seconds * 1e3:.3g}" + (f" ({error:.0e})" if error is not None else "")
            axes.text(length, place, text, va="center", fontsize=9)
        axes.set(title=label, xlim=(0, 1.5 * limit), xticks=[], xlabel="ms (error)")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    all_axes[0].set_yticks(range(len(names)), names)
    all_axes[0].invert_yaxis()
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "husk"}):
        figure.savefig(path, metadata={"Date": None})
