"""Just enough reading of XLA's text form to see what a compiled program does."""

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-")


class Instruction(NamedTuple):
    """`dtype` and `shape` are those of the first result."""

    opcode: str
    dtype: str
    shape: tuple[int, ...]
    operands: list["Instruction"]
    attributes: str

    @property
    def size(self):
        return math.prod(self.shape)

    def find(self, pattern):
        match = re.search(pattern, self.attributes)
        return match and match[1]


class Module:
    """The instructions of each computation, those inside fusions included."""

    def __init__(self, text):
        self.computations, named = {}, {}
        for line in text.splitlines():
            if head := re.match(r"(ENTRY )?%(\S+) \(", line):
                body = self.computations["ENTRY" if head[1] else head[2]] = []
            elif match := _INSTRUCTION.match(line):
                name, result, opcode, operands, attributes = match.groups()
                dtype, dimensions = (_ARRAY.findall(result) or [("", "")])[0]
                shape = tuple(map(int, filter(None, dimensions.split(","))))
                operands = [named[operand] for operand in re.findall(r"%([\w.-]+)", operands)]
                named[name] = Instruction(opcode, dtype, shape, operands, attributes)
                body.append(named[name])
        self.instructions = [one for body in self.computations.values() for one in body]

    @property
    def products(self):
        library = r'custom_call_target="(__cublas\$(gemm|lt))'
        return [one for one in self.instructions if one.opcode == "dot" or one.find(library)]

    @property
    def tf32_products(self):
        """Those of float32 whose precision is left to the card."""
        named = r'(\{highest,highest\}|"HIGHEST","HIGHEST"|(?i:dot_bf16_bf16_f32_x3))'
        return [p for p in self.products if p.operands[0].dtype == "f32" and not p.find(named)]

    def widths(self, least):
        """The unbatched result dimensions of each product that reads or writes `least` numbers."""
        batch = r'lhs_batch_dim(?:s=\{|ensions":\[)([^]}]*)'
        return [
            p.shape[len(re.findall(r"\d+", p.find(batch) or "")) :]
            for p in self.products
            if max(one.size for one in (p, *p.operands)) >= least
        ]

    @property
    def racing_scatters(self):
        """Those whose result depends on the order in which threads add floats."""
        scatters = [one for one in self.instructions if one.opcode == "scatter"]
        return [s for s in scatters if s.dtype[0] == "f" and not s.find("(unique_indices=true)")]

    @property
    def collectives(self):
        started = (one.opcode.removesuffix("-start") for one in self.instructions)
        return [name for name in started if name.startswith(COLLECTIVES) and "-done" not in name]

    def waits(self, computation="ENTRY"):
        """How often the host reads a flag, if open loops turn once and no branch has more."""
        total = 0
        for one in self.computations[computation]:
            if one.opcode == "while":
                inside = self.waits(one.find(r"body=%([\w.-]+)"))
                turns = one.find(r'"known_trip_count":\{"n":"(\d+)"')
                total += inside * int(turns) if turns else inside + 1
            elif one.opcode == "call":
                total += self.waits(one.find(r"to_apply=%([\w.-]+)"))
            else:
                total += one.opcode == "conditional"
        return total
