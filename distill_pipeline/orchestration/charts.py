"""Charts for the UI's metadata."""

import base64
from collections.abc import Mapping, Sequence
from html import escape

GREEN, BROWN, BLUE = "#2f9e63", "#b4776a", "#4f6bed"
_WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _ROW_HEIGHT = 400, 150, 190, 24


def render_bar_chart(title: str, bars: Mapping[str, float], colors: Mapping[str, str]) -> str:
    """Render `bars` as a Markdown image."""
    height, max_value = 44 + _ROW_HEIGHT * len(bars), max(bars.values(), default=0) or 1
    shapes = []
    for row_index, (label, value) in enumerate(bars.items()):
        y, width, color = 36 + _ROW_HEIGHT * row_index, _BAR_WIDTH * value / max_value, colors.get(label, BLUE)
        shapes += [
            f'<text x="{_LABEL_WIDTH - 8}" y="{y + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{_LABEL_WIDTH}" y="{y}" width="{width:.1f}" height="18" fill="{color}"/>',
            f'<text x="{_LABEL_WIDTH + width + 6:.1f}" y="{y + 13}">{value:,}</text>',
        ]
    return _render_image(title, height, shapes)


def render_line_chart(title: str, x_label: str, points: Sequence[tuple[float, float]]) -> str:
    """Render `points` as a Markdown image. Their x values ascend from 0, and their y values are percentages."""
    left, right, top, bottom = 44, _WIDTH - 16, 40, 200
    max_x = points[-1][0]
    coordinates = (
        f"{left + (right - left) * x / (max_x or 1):.1f},{bottom - (bottom - top) * y / 100:.1f}" for x, y in points
    )
    shapes = []
    for percent in range(0, 101, 25):
        y = bottom - (bottom - top) * percent // 100
        shapes += [
            f'<line x1="{left}" x2="{right}" y1="{y}" y2="{y}" stroke="#ddd"/>',
            f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{percent}</text>',
        ]
    max_x_text = f"{max_x:,.0f}" if max_x >= 100 else f"{max_x:.3g}"
    shapes += [
        f'<polyline points="{" ".join(coordinates)}" fill="none" stroke="{GREEN}" stroke-width="2"/>',
        f'<text x="{left}" y="{bottom + 18}">0</text>',
        f'<text x="{right}" y="{bottom + 18}" text-anchor="end">{max_x_text} {escape(x_label)}</text>',
    ]
    return _render_image(title, bottom + 30, shapes)


def _render_image(title: str, height: int, shapes: list[str]) -> str:
    """Its white background keeps the image legible in the dark theme."""
    shapes = [
        f'<rect width="{_WIDTH}" height="{height}" rx="6" fill="white"/>',
        f'<text x="12" y="22" font-weight="bold">{escape(title)}</text>',
        *shapes,
    ]
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'font-family="sans-serif" font-size="12" fill="#222">{"".join(shapes)}</svg>'
    )
    return f"![{title}](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})"


def compute_length_histogram(lengths: Mapping[int, int], bin_count: int = 10) -> dict[str, float]:
    """Group `lengths`, which maps a token count to a row count, into at most about `bin_count` labelled ranges."""
    bin_width = max(1, -(-max(lengths) // bin_count))
    bin_width = -(-bin_width // 10 ** (len(str(bin_width)) - 1)) * 10 ** (len(str(bin_width)) - 1)  # a round number
    return {
        f"{start + 1:,} to {start + bin_width:,}": sum(
            row_count for size, row_count in lengths.items() if start < size <= start + bin_width
        )
        for start in range((min(lengths) - 1) // bin_width * bin_width, max(lengths), bin_width)
    }
