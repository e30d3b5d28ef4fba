"""Draws docs/healthy-record-delay.svg from the poller model: `python -m benchmarks.plot`."""

from __future__ import annotations

import math

from local.environment import isolate_from_aws
from local.install import PROJECT_ROOT

from .harness import require
from .incidents.cases import InputGenerator
from .incidents.deployments import synthesize_deployment
from .incidents.incident import Incident
from .incidents.simulation import BISECTING_MAPPING, Result, simulate_consumer, simulate_mapping

SVG_PATH = PROJECT_ROOT / "docs" / "healthy-record-delay.svg"
BAD_RECORD_COUNT, IMPORT_MINUTE = 1000, 3
MAX_MINUTES, MAX_DELAY_MINUTES = 21, 15
LEFT, RIGHT, TOP, BOTTOM = 64, 690, 76, 266
RED, BLUE, GRAY = "#c2410c", "#1d4ed8", "#57606a"

Point = tuple[float, float]


def build_import_incident() -> Incident:
    generator = InputGenerator("plot", is_small=False)
    bad_writes = generator.generate_writes([IMPORT_MINUTE * 60] * BAD_RECORD_COUNT, range(BAD_RECORD_COUNT))
    healthy_writes = generator.generate_writes(range(0, MAX_MINUTES * 60 + 1, 2))
    return generator.build_incident(bad_writes + healthy_writes, "unavailable-text")


def compute_points(result: Result) -> list[Point]:
    """Return each healthy record's time of writing and its delay, both in seconds."""
    require(not result.count_unapplied(), "a healthy record was never applied")
    times = [result.incident.writes[index].time for index in result.incident.find_healthy_indexes()]
    return list(zip(times, result.compute_delays(), strict=True))


def to_x(minutes: float) -> float:
    return round(LEFT + (RIGHT - LEFT) * minutes / MAX_MINUTES, 1)


def to_y(minutes: float) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * minutes / MAX_DELAY_MINUTES, 1)


def render_text(x: float, y: float, content: str, color: str = GRAY, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" fill="{color}" text-anchor="{anchor}">{content}</text>'


def render_line(points: list[Point], color: str) -> str:
    pixels = " ".join(f"{to_x(time / 60):g},{to_y(delay / 60):g}" for time, delay in points)
    return f'<polyline points="{pixels}" fill="none" stroke="{color}" stroke-width="2.5" stroke-linejoin="round"/>'


def format_max_delay(points: list[Point]) -> str:
    return f"up to {math.ceil(max(delay for _, delay in points))} s"


def render_svg() -> str:
    incident = build_import_incident()
    bisect = compute_points(simulate_mapping(incident, "throwing", BISECTING_MAPPING))
    ours = compute_points(simulate_consumer(incident, "throwing", synthesize_deployment(incident.configuration)))
    title = f"Delay of healthy records around an import of {BAD_RECORD_COUNT:,} bad ones"
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 316" font-family="sans-serif" font-size="13">',
        f"<title>{title}</title>",
        '<rect width="720" height="316" fill="#fff"/>',
        f'<text x="{LEFT}" y="30" font-size="15" fill="#1f2328">{title}</text>',
        render_text(LEFT, 50, "Simulated: one shard, a healthy write every 2 seconds, a handler that throws"),
    ]
    for minutes in range(0, MAX_DELAY_MINUTES + 1, 5):
        parts.append(f'<path d="M{LEFT} {to_y(minutes)}H{RIGHT}" stroke="#d8dee4"/>')
        parts.append(render_text(LEFT - 8, to_y(minutes) + 4, f"{minutes} min", anchor="end"))
    for minutes in range(0, MAX_MINUTES + 1, 5):
        parts.append(render_text(to_x(minutes), BOTTOM + 20, f"{minutes} min", anchor="middle"))
    parts += [
        render_text(to_x(IMPORT_MINUTE), BOTTOM + 38, "import", anchor="middle"),
        render_text(RIGHT, BOTTOM + 38, "time of the write", anchor="end"),
        f'<path d="M{to_x(IMPORT_MINUTE)} {BOTTOM}v24" stroke="{GRAY}"/>',
        render_line(bisect, RED),
        render_line(ours, BLUE),
        render_text(to_x(6.5), to_y(11.5), f"Bisecting, 2 retries, a destination: {format_max_delay(bisect)}", RED),
        render_text(to_x(3.4), to_y(0) - 12, f"ResilientStreamConsumer: {format_max_delay(ours)}", BLUE),
        "</svg>",
    ]
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    isolate_from_aws()
    SVG_PATH.write_text(render_svg(), encoding="utf-8")
