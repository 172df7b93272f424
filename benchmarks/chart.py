"""The comparison as a bar chart in SVG."""

from collections.abc import Mapping

_OURS, _PEERS = "#e8590c", ("#ced4da", "#adb5bd", "#74c0fc", "#4c6ef5", "#8ce99a", "#2f9e44", "#b197fc")
_BAR, _GAP, _HEIGHT, _TOP, _MARGIN = 22, 26, 220, 70, 20


def bar_chart(speeds: Mapping[str, Mapping[str, float]], subject: str) -> str:
    """`speeds` has, for each workload, how many times as fast as eager each engine is."""
    engines = list(dict.fromkeys(engine for row in speeds.values() for engine in row))
    colours = dict(zip((engine for engine in engines if engine != subject), _PEERS, strict=False)) | {subject: _OURS}
    scale = _HEIGHT / max((speed for row in speeds.values() for speed in row.values()), default=1)
    group, floor = len(engines) * _BAR + _GAP, _TOP + _HEIGHT
    parts, legend_end = [f'<text x="{_MARGIN}" y="22" font-size="14">Speed, as a multiple of eager\'s</text>'], _MARGIN
    for engine in engines:
        parts.append(f'<rect x="{legend_end}" y="34" width="11" height="11" fill="{colours[engine]}"/>')
        parts.append(f'<text x="{legend_end + 15}" y="44">{engine}</text>')
        legend_end += 30 + 7 * len(engine)
    for number, (workload, row) in enumerate(speeds.items()):
        left = _MARGIN + number * group
        parts.append(f'<text x="{left + (group - _GAP) / 2}" y="{floor + 18}" text-anchor="middle">{workload}</text>')
        for engine, speed in row.items():
            x, y = left + engines.index(engine) * _BAR, round(floor - speed * scale)
            parts.append(f'<rect x="{x}" y="{y}" width="{_BAR - 2}" height="{floor - y}" fill="{colours[engine]}"/>')
            parts.append(
                f'<text x="{x + _BAR / 2 - 1}" y="{y - 4}" font-size="10" text-anchor="middle">{speed:.1f}</text>'
            )
    size = f'width="{max(legend_end, 2 * _MARGIN + len(speeds) * group - _GAP)}" height="{floor + 30}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
