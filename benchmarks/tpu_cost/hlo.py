"""Reading the text of a scheduled HLO module, as libtpu dumps it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

_COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(")
_OPERATION = re.compile(
    r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<shape>.*?) (?P<opcode>[a-z][a-z0-9-]*)\((?P<inside>.*?)\)(?P<attributes>, .*)?$"
)
_ARRAY = re.compile(r"(?P<dtype>[a-z]\w*)\[(?P<dims>[\d,]*)\](?P<layout>\{[^}]*\})?")


@dataclass(frozen=True)
class Array:
    dtype: str = ""
    dims: tuple[int, ...] = ()
    in_hbm: bool = False  # Otherwise it is in the core's own memory, which the layout marks with S(n).

    @property
    def elements(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return self.elements * (int(bits[0]) if bits else 8) / 8


@dataclass(eq=False)
class Operation:
    name: str
    shape: str
    opcode: str
    inside: str  # What stands in its brackets: operands, a parameter's number or a constant's value.
    attributes: str
    computation: dict[str, "Operation"] = field(repr=False)  # The one that holds it.
    module: dict[str, dict[str, "Operation"]] = field(repr=False)

    @cached_property
    def outputs(self) -> list[Array]:
        return [
            Array(
                found["dtype"], tuple(map(int, re.findall(r"\d+", found["dims"]))), "S(" not in (found["layout"] or "")
            )
            for found in _ARRAY.finditer(self.shape)
        ]

    @cached_property
    def operand_names(self) -> list[str]:
        return re.findall(r"%([^\s,]+)", self.inside)

    @cached_property
    def inputs(self) -> list[Array]:
        """One array for each operand. An operand such as `%name#1` is an element of a tuple."""
        arrays = []
        for operand in self.operand_names:
            name, *indices = operand.split("#")
            arrays.append((self.computation[name].outputs or [Array()])[int(indices[0]) if indices else 0])
        return arrays

    def users(self) -> Iterator[tuple["Operation", int]]:
        """Each operation that takes this one, with the index of the operand."""
        for other in self.computation.values():
            yield from ((other, index) for index, name in enumerate(other.operand_names) if name == self.name)

    def attribute(self, pattern: str) -> str | None:
        found = re.search(pattern, self.attributes)
        return found[1] if found else None

    def called(self, attribute: str = "calls") -> list["Operation"]:
        """The operations of the computation that an attribute names."""
        return list(self.module[self.attribute(attribute + r"=%([^\s,]+)") or ""].values())

    def parts(self) -> list["Operation"]:
        """The operations inside a fusion, or else this one alone."""
        return [leaf for inner in self.called() for leaf in inner.parts()] if self.opcode == "fusion" else [self]


def parse(text: str) -> list[Operation]:
    """The operations of the entry computation, in the order in which they run."""
    module: dict[str, dict[str, Operation]] = {}
    computation: dict[str, Operation] = {}
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            computation = module["ENTRY" if header["entry"] else header["name"]] = {}
        elif found := _OPERATION.match(line):
            computation[found["name"]] = Operation(**found.groupdict(""), computation=computation, module=module)
    return list(module["ENTRY"].values())
