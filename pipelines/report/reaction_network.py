"""The report's diagram of a reaction network. Points are complex numbers, in inches before any scaling."""

from __future__ import annotations

import textwrap
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle, FancyBboxPatch, Polygon

from dynamics.results.record import Record
from pipelines.report.canvas import BLUE, DARK_GREY, GREY, NARROW_WIDTH, WIDE_WIDTH, Panel, format_label, render_panel
from pipelines.report.graph_layout import compute_layout

MAX_SPECIES = 16
MAX_REACTIONS = 32
_MIN_HEIGHT, _MAX_HEIGHT = 1.0, 6.5
_MARGIN = 0.25
_EDGE_LENGTH = 0.6  # from a junction to the border of a node
_JUNCTION_RADIUS = 0.095
_LINE_CHARACTERS = 12  # a longer name is wrapped
_UNSUPPORTED_COLOR = "#9a6700"


@dataclass(frozen=True)
class _Node:
    """A species, an empty side, or the junction of the reactions that connect the same nodes."""

    label: str = ""
    is_species: bool = False

    @property
    def half_size(self) -> complex:
        """Half the width and half the height."""
        if not self.is_species:
            return 0.09 + 0.09j
        lines = self.label.split("\n")
        return complex(0.11 + 0.048 * max(map(len, lines)), 0.06 + 0.09 * len(lines))


@dataclass(frozen=True)
class _Arrow:
    """One reaction, by node index. A species on both sides is a modifier, and only its net change is drawn."""

    junction: int
    sources: dict[int, int]  # the stoichiometric coefficient of each node
    targets: dict[int, int]
    modifiers: list[int]
    is_dashed: bool
    numbers: tuple[int, ...]  # in the table of reactions; a second number is that of the reverse reaction


def render_reaction_network(result: Record) -> Panel | None:
    """Return the diagram, or None if `result` has no reactions, or too many to be legible."""
    if not 0 < len(result.reactions) <= MAX_REACTIONS:
        return None
    nodes, arrows = _build_graph(result)
    if sum(node.is_species for node in nodes) > MAX_SPECIES:
        return None
    edges = {(arrow.junction, end) for arrow in arrows for end in (*arrow.sources, *arrow.targets, *arrow.modifiers)}
    edge_array = np.array(sorted(edges))
    lengths = np.array([_EDGE_LENGTH + nodes[end].half_size.real for end in edge_array[:, 1]])
    flow = np.zeros(len(nodes))
    for index, arrow in enumerate(arrows):  # earlier reactions weigh more, which orients a reversible pair
        flow[list(arrow.sources)] -= 1 / (index + 1)
        flow[list(arrow.targets)] += 1 / (index + 1)
    siblings = [pair for arrow in arrows for side in (arrow.sources, arrow.targets) for pair in combinations(side, 2)]
    positions = compute_layout(len(nodes), edge_array, lengths, siblings, flow)
    half_sizes = np.array([(node.half_size.real, node.half_size.imag) for node in nodes])
    width, height = 2 * ((np.abs(positions) + half_sizes).max(axis=0) + _MARGIN)
    is_wide = bool(width > NARROW_WIDTH)
    scale = min(1.0, WIDE_WIDTH / width, _MAX_HEIGHT / height)
    view = complex((WIDE_WIDTH if is_wide else NARROW_WIDTH) / scale, max(height, _MIN_HEIGHT / scale))
    draw = partial(_draw_network, nodes, arrows, positions[:, 0] + 1j * positions[:, 1], view, scale)
    return render_panel("Reaction network", draw, view.imag * scale, is_wide)


def _build_graph(result: Record) -> tuple[list[_Node], list[_Arrow]]:
    nodes: list[_Node] = []
    indices: dict[object, int] = {}

    def add_node(key: object, node: _Node) -> int:
        if key not in indices:
            indices[key] = len(nodes)
            nodes.append(node)
        return indices[key]

    def add_species(name: str) -> int:
        return add_node(name, _Node(textwrap.fill(format_label(name), _LINE_CHARACTERS), is_species=True))

    arrows: list[_Arrow] = []
    for number, reaction in enumerate(result.reactions, 1):
        reactants, products = Counter(reaction.reactants), Counter(reaction.products)
        net_sides = reactants - products, products - reactants
        rate_names = sorted(result.get_user_name(symbol.name) for symbol in reaction.template.free_symbols)
        modifiers = [*(reactants & products)]
        modifiers += [name for name in rate_names if name in result.equations and name not in reactants + products]
        key = frozenset(frozenset(side) for side in net_sides), frozenset(modifiers)
        sources, targets = (
            {add_species(name): count for name, count in side.items()} or {add_node((key, "empty"), _Node("∅")): 1}
            for side in net_sides
        )
        is_dashed = reaction.mark not in (None, "supported")
        modifier_indices = list(map(add_species, modifiers))
        _add_arrow(arrows, _Arrow(add_node(key, _Node()), sources, targets, modifier_indices, is_dashed, (number,)))
    return nodes, arrows


def _add_arrow(arrows: list[_Arrow], arrow: _Arrow) -> None:
    """Append `arrow`, or merge it into that of its reverse reaction if both have the same line style."""
    for index, other in enumerate(arrows):
        is_reverse = (other.junction, other.sources, other.targets) == (arrow.junction, arrow.targets, arrow.sources)
        if is_reverse and other.is_dashed == arrow.is_dashed and len(other.numbers) == 1:
            arrows[index] = replace(other, numbers=other.numbers + arrow.numbers)
            return
    arrows.append(arrow)


def _draw_network(
    nodes: list[_Node], arrows: list[_Arrow], points: np.ndarray, view: complex, scale: float, axes: Axes
) -> None:
    """`view` is the width and height of the visible area, and `scale` its reduction to fit the page."""
    axes.set_position((0, 0, 1, 1))
    axes.set_axis_off()
    axes.set(xlim=(-view.real / 2, view.real / 2), ylim=(-view.imag / 2, view.imag / 2))
    painter = _Painter(axes, nodes, points, scale)
    for index in range(len(nodes)):
        painter.draw_node(index)
    for index, arrow in enumerate(arrows):
        # Reactions that share a junction, such as two directions with different marks, are drawn side by side.
        group = [other for other in range(len(arrows)) if arrows[other].junction == arrow.junction]
        lane = group.index(index) - (len(group) - 1) / 2
        painter.draw_reaction(arrow, 2.3j * _JUNCTION_RADIUS * lane * painter.get_direction(arrows[group[0]]))


@dataclass(frozen=True)
class _Painter:
    axes: Axes
    nodes: list[_Node]
    points: np.ndarray
    scale: float

    def get_direction(self, arrow: _Arrow) -> complex:
        """Return the unit vector from the centroid of the sources to that of the targets."""
        vector = self.points[list(arrow.targets)].mean() - self.points[list(arrow.sources)].mean()
        return complex(np.exp(1j * np.angle(vector)))

    def draw_node(self, index: int) -> None:
        node, point = self.nodes[index], self.points[index]
        if node.is_species:
            corner, size = point - node.half_size, 2 * node.half_size
            style: dict[str, Any] = {
                "boxstyle": "round,pad=0,rounding_size=0.1",
                "facecolor": "#ddf4ff",
                "edgecolor": BLUE,
            }
            self.axes.add_patch(FancyBboxPatch((corner.real, corner.imag), size.real, size.imag, zorder=3, **style))
        if node.label:
            self._draw_text(point, node.label, 10.5 if node.is_species else 13, DARK_GREY if node.is_species else GREY)

    def draw_reaction(self, arrow: _Arrow, offset: complex) -> None:
        """Draw curves that pass through the junction along one tangent. `offset` shifts them sideways."""
        junction, direction = self.points[arrow.junction] + offset, self.get_direction(arrow)
        color = _UNSUPPORTED_COLOR if arrow.is_dashed else DARK_GREY
        style: dict[str, Any] = {
            "color": color,
            "linewidth": 1.3 * self.scale,
            "linestyle": (0, (3, 2)) if arrow.is_dashed else "-",
        }
        for side, tangent in ((arrow.sources, -direction), (arrow.targets, direction)):
            for index, coefficient in side.items():
                curve = self._compute_curve(junction, tangent, index, 0.6 * offset)
                self.axes.plot(curve.real, curve.imag, **style)
                end_tangent = np.exp(1j * np.angle(curve[-1] - curve[max(len(curve) - 8, 0)]))
                if side is arrow.targets or len(arrow.numbers) > 1:
                    head = curve[-1] + end_tangent * np.array([0.02, -0.1 + 0.045j, -0.1 - 0.045j])
                    self.axes.add_patch(Polygon(np.c_[head.real, head.imag], color=color, linewidth=0, zorder=4))
                if coefficient > 1:
                    outward = offset / abs(offset) if offset else 1j * end_tangent
                    self._draw_text(curve[-1] - 0.2 * end_tangent + 0.12 * outward, f"×{coefficient}", 8, color)
        label = ",".join(map(str, arrow.numbers))
        radius = max(_JUNCTION_RADIUS, 0.035 + 0.031 * len(label))
        for index in arrow.modifiers:
            # It arrives at a right angle, so that it cannot overlap the curve to the same species.
            normal = 1j * direction * np.copysign(1, ((self.points[index] - junction) / direction).imag)
            start = junction + (radius + 0.045) * normal
            curve = self._compute_curve(start, normal, index, 0.1 * normal)
            self.axes.plot(curve.real, curve.imag, color=BLUE, linewidth=0.9 * self.scale, linestyle=style["linestyle"])
            self._draw_circle(start, 0.035, BLUE)
        self._draw_circle(junction, radius, color)
        self._draw_text(junction, label, 7.5, color)

    def _compute_curve(self, start: complex, tangent: complex, index: int, offset: complex) -> np.ndarray:
        """Return a quadratic Bézier curve from `start` along `tangent`, up to the border of the node `index`."""
        end = self.points[index] + offset
        control, fraction = start + 0.4 * abs(end - start) * tangent, np.linspace(0, 1, 80)
        curve = (1 - fraction) ** 2 * start + 2 * fraction * (1 - fraction) * control + fraction**2 * end
        relative, limit = curve - self.points[index], self.nodes[index].half_size + (0.04 + 0.04j)
        is_outside = (np.abs(relative.real) > limit.real) | (np.abs(relative.imag) > limit.imag)
        return np.asarray(curve[is_outside | (fraction == 0)])

    def _draw_circle(self, point: complex, radius: float, color: str) -> None:
        style: dict[str, Any] = {"facecolor": "white", "edgecolor": color, "linewidth": self.scale}
        self.axes.add_patch(Circle((point.real, point.imag), radius, zorder=4, **style))

    def _draw_text(self, point: complex, text: str, font_size: float, color: str) -> None:
        alignment: dict[str, Any] = {"ha": "center", "va": "center_baseline" if "\n" not in text else "center"}
        self.axes.text(point.real, point.imag, text, size=font_size * self.scale, color=color, zorder=5, **alignment)
