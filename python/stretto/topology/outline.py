"""A topology as the labelled tree that people are shown, with each core folded into a count."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stretto import _core
from stretto.base.messages import printable
from stretto.topology import Part, Port, Topology

_LONGEST_DETAIL = 100


@dataclass(frozen=True)
class Box:
    kind: str
    title: str
    details: list[str]
    children: list["Box"]


def _size(count: int) -> str:
    unit = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{round(count / 1024**unit, 2 if unit < 3 else 1):g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[unit]}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _port(port: Port) -> str:
    name = f"{port.name}:{port.number}" if port.rdma and port.number else port.name
    speed = f" {port.bandwidth * 8:g} Gb/s" if port.bandwidth else ""
    return name + speed + " RDMA" * port.rdma + " (down)" * (not port.up)


def _box(kind: str, title: str, details: Iterable[str], children: list[Box]) -> Box:
    shown = [printable(detail) for detail in details if detail]
    cut = [text if len(text) <= _LONGEST_DETAIL else text[:_LONGEST_DETAIL] + "..." for text in shown]
    return Box(kind, title, cut, children)


class _Outline:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._children: dict[str | None, list[Part]] = defaultdict(list)
        for part in topology.parts:
            self._children[part.parent].append(part)

    def _private_caches(self, part: Part) -> tuple[str, ...] | None:
        """If `part` is a core, or a cache of one core's alone, the caches from there down."""
        below = self._children[part.name]
        if part.kind == "core":
            return ()
        inner = self._private_caches(below[0]) if part.kind == "cache" and len(below) == 1 else None
        return (
            None
            if inner is None
            else (f"L{part.level} {_size(part.bytes) * bool(part.bytes)}".strip(), *inner)
        )

    def _details(self, part: Part) -> Iterator[str]:
        yield part.model
        yield _size(part.bytes) if part.bytes else ""
        if part.kind in ("numa", "cache") and part.cpus:
            yield f"CPUs {_core.cpu_list(part.cpus)}"
        yield f"PCIe {part.bandwidth:g} GB/s" if part.bandwidth else ""
        yield from map(_port, part.ports)
        if part.kind == "accelerator" and (card := self._topology.nearest_card(part)):
            name = card.ports[0].name if card.ports else card.name
            yield f"nearest card {name} ({self._topology.path(part, card).kind})"

    def box(self, part: Part) -> Box:
        cores: Counter[tuple[int, tuple[str, ...]]] = Counter()
        children = []
        for child in self._children[part.name]:
            if (caches := self._private_caches(child)) is None:
                children.append(self.box(child))
            else:
                cores[len(child.cpus), caches] += 1
        folded = [
            _box(
                "core",
                _counted(count, "core"),
                [f"each {_counted(threads, 'thread')}", ", ".join(caches)],
                [],
            )
            for (threads, caches), count in cores.items()
        ]
        title = f"{part.kind} {part.name}" if ":" in part.name else part.name
        return _box(part.kind, title, self._details(part), folded + children)


def outline(topology: Topology) -> Box:
    return _Outline(topology).box(topology.parts[0])


def path_table(topology: Topology) -> list[str]:
    """Lines of fixed width: the path between each two accelerators, and their best ring."""
    parts = [part for part in topology.parts if part.kind == "accelerator"]
    if len(parts) < 2:
        return []

    def cell(source: Part, target: Part) -> str:
        path = topology.path(source, target)
        return "-" if source is target else f"{path.kind} {path.bandwidth:.4g}"

    rows = [["", *map(str, range(len(parts)))]]
    rows += [[f"{index} {a.name}", *(cell(a, b) for b in parts)] for index, a in enumerate(parts)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ring = topology.ring()
    slowest = min(topology.path(a, b).bandwidth for a, b in zip(ring, ring[1:] + ring[:1], strict=True))
    return [
        "Paths between accelerators, in GB/s:",
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        f"Best ring: {' '.join(str(parts.index(part)) for part in ring)}, at {slowest:.4g} GB/s",
    ]
