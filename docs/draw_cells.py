"""Draw the README's figure of the sample cells: python docs/draw_cells.py"""

from pathlib import Path

from matplotlib.figure import Figure

import formlets


def main() -> None:
    model = formlets.model.fit(formlets.sample("cells"))
    figure = Figure(figsize=(13, 3.7), layout="constrained")
    left, middle, right = figure.subplots(1, 3, width_ratios=[1.15, 1, 1.05])
    formlets.figures.morphospace_figure(model, "treatment", ax=left)
    left.get_legend().remove()
    left.set_title("morphospace", fontsize=10)
    formlets.figures.means_figure(model, "treatment", ax=middle)
    middle.set_title("mean shapes", fontsize=10)
    formlets.figures.displacement_figure(formlets.model.map(model, "treatment"), ax=right)
    figure.savefig(Path(__file__).with_name("cells.png"), dpi=100)


if __name__ == "__main__":
    main()
