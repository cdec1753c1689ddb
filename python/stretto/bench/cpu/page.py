"""The table of CPUs in a Markdown page, to which each run adds or gives anew the rows of its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stretto.base.errors import UsageError
from stretto.base.files import write_text
from stretto.bench import survey
from stretto.bench.cpu import summary, targets

BEGIN, END = "<!-- stretto bench cpu: begin -->", "<!-- stretto bench cpu: end -->"
_LABELS = ("CPU", "mode", "against")
_FIGURES = (
    "threads",
    *(f"`{model}`" for model in survey.MAIN_MODELS),
    "geometric mean",
    "linear layers, of peak",
    "attention, of peak",
)


def split(path: Path) -> tuple[str, list[str], str]:
    """The text up to the table, its rows, and the text after it."""
    text = path.read_text(encoding="utf-8", errors="replace")
    before, _, rest = text.partition(BEGIN)
    table, found, after = rest.partition(END)
    lines = [line for line in table.splitlines() if line.strip()]
    if not found or "\ufffd" in text or not all(line.startswith("|") for line in lines):
        raise UsageError(
            f"argument --update: must be UTF-8 with the lines {BEGIN} and {END}, and at most a table between "
            f"them; got {str(path)!r}"
        )
    return before + BEGIN, lines[2:], END + after


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _share(large: Mapping[str, Any] | None) -> str:
    return f"{large['share_of_peak']:.0%} {large['arithmetic']}" if large else ""


def _row(document: Mapping[str, Any], label: str, mode: str) -> str:
    results, overall = summary.in_mode(document["models"], mode), document["overall"][mode]
    return _line(
        [
            label,
            mode,
            "eager fp32" if document["kind"] == targets.WITHOUT_BF16 else "eager bf16",
            str(document["threads"]),
            *(f"{results[m]['against_eager']:.2f}x" if m in results else "" for m in survey.MAIN_MODELS),
            f"**{overall['against_eager']:.2f}x**",
            _share(overall["linear"]),
            _share(overall["attention_128"]),
        ]
    )


def update(path: Path, document: Mapping[str, Any]) -> None:
    before, rows, after = split(path)
    label = survey.cpu_label(document).replace("|", "\\|")
    others = [row for row in rows if not row.startswith(_line([label]))]
    place = next((index for index, row in enumerate(rows) if row not in others), len(rows))
    ours = [_row(document, label, mode) for mode in document["overall"]]
    head = [_line([*_LABELS, *_FIGURES]), "|" + "---|" * len(_LABELS) + "--:|" * len(_FIGURES)]
    table = "\n".join([*head, *others[:place], *ours, *others[place:]])
    write_text(path, f"{before}\n\n{table}\n\n{after}")
