"""`llm doctor org/repo-GGUF`: the repository's quantisations, side by side."""

from ...engine.diagnosis.examination import Examination
from ...engine.planning.quantisations import Candidate
from ...engine.units import format_size
from .report import Report, picked
from .screen import Screen, grid, rate_text


def quantisations_section(found: Examination) -> list[Report]:
    return [
        {
            **picked(each.listed, "name tag file size_bytes downloaded"),
            **picked(each, "longest_model_len obstacle"),
            "ceiling_tokens_per_second": _ceiling(each, found),
            "estimated": not each.problem,
            "offloaded": bool(each.offloaded_tokens_per_second),
            "recommended": _is_recommended(each, found),
        }
        for each in found.quantisations
    ]


def show_quantisations(found: Examination, screen: Screen) -> None:
    speed = "Tokens/s" if found.bytes_a_second else ""
    rows: list[list[str | tuple[str, str]]] = [
        ["", *((title, "dim") for title in ("Quantisation", "Size", "Longest context", speed)), ""]
    ]
    for each in found.quantisations:
        about, ceiling = "" if each.problem else "~", _ceiling(each, found)
        is_best, lack = _is_recommended(each, found), "cannot run" if each.obstacle else "does not fit"
        remarks = ["recommended"] * is_best + ["downloaded"] * each.listed.downloaded + [each.obstacle]
        remarks += ["offloaded"] * bool(each.offloaded_tokens_per_second)
        rows.append(
            [
                screen.mark("ok") if is_best else "",
                (each.listed.tag, "bold" * is_best),
                format_size(each.listed.size_bytes),
                f"{about}{each.longest_model_len:,}" if each.longest_model_len else (lack, "dim"),
                about + rate_text(ceiling) if ceiling else "",
                (", ".join(filter(None, remarks)), "green" if is_best else "dim"),
            ]
        )
    screen.draw(grid("lwrrrw", rows))
    is_estimated = any(each.longest_model_len and not each.problem for each in found.quantisations)
    notes = " ~ is estimated from the file's size." * is_estimated
    notes += speed and f" {speed} is a ceiling for one short reply."
    if speed and any(each.offloaded_tokens_per_second for each in found.quantisations):
        notes += " With offloading it is an estimate."
    screen.say((notes and f" {notes}\n", "dim"))


def _is_recommended(candidate: Candidate, found: Examination) -> bool:
    return candidate.listed.name == found.problem.name and not found.shortfall


def _ceiling(candidate: Candidate, found: Examination) -> float | None:
    if candidate.offloaded_tokens_per_second:
        return candidate.offloaded_tokens_per_second if found.bytes_a_second else None
    rate, read_bytes = found.bytes_a_second, candidate.read_bytes_per_token
    return rate / read_bytes if rate and read_bytes and candidate.longest_model_len else None
