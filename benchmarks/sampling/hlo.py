"""Counts what one run of a program costs a GPU, from its optimised HLO."""

import collections
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(,.*)?$", re.MULTILINE)
_ARRAY = re.compile(r"\b(?!s8\[)(pred|[a-z]+\d+)\[([\d,]*)\]")
"""The only arrays of bytes are cuBLAS's workspaces, which a product hardly touches."""
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "fusion-done", "copy-done"}
_READS_A_PART, _WRITES_A_PART = (
    {"dynamic-slice", "slice", "gather"},
    {"dynamic-update-slice": 1, "scatter": 2},
)
"""The second has the place of the update among the operands."""
_ATTENTION = re.compile(r'custom_call_target="(__gpu\$xla\.gpu\.triton|triton_kernel_call|mosaic_gpu)')


class Instruction(NamedTuple):
    size: int
    """The bytes of its result."""
    code: str
    operands: list[str]
    rest: str

    def called(self, key: str) -> str:
        return re.search(key + r"=%([\w.\-]+)", self.rest)[1]


class Program:
    """`cost` counts kernels, the bytes that they move, and the loop tests that the host makes.

    An attention kernel's bytes leave out the cache, of which it reads what its tables say. A loop of unknown
    length counts as one turn, so the cost of a decode call is that of a call with one step.
    """

    def __init__(self, text: str, cache_bytes: int):
        self._cache_bytes, self._computations = cache_bytes, {}
        for entry, name, body in _COMPUTATION.findall(text):
            self._computations[name] = {
                own: Instruction(_bytes(shape), code, re.findall(r"%([\w.\-]+)", operands), rest)
                for own, shape, code, operands, rest in _INSTRUCTION.findall(body)
            }
            if entry:
                self.cost = self._cost(name)

    def _cost(self, name: str) -> collections.Counter:
        cost, body = collections.Counter(), self._computations[name]
        for one in body.values():
            if one.code == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', one.rest)
                turns = int(known[1]) if known else 1
                cost += {key: turns * count for key, count in self._cost(one.called("body")).items()}
                if not known:
                    cost += self._cost(one.called("condition")) + collections.Counter(loop_tests=1)
            elif one.code == "call":
                cost += self._cost(one.called("to_apply"))
            elif one.code not in _FREE:
                cost.update(kernels=1, bytes=self._moved(one, body))
        return cost

    def _moved(self, one: Instruction, body: dict) -> int:
        sizes = [body[name].size for name in one.operands]
        if _ATTENTION.search(one.rest):
            return one.size + sum(size for size in sizes if size != self._cache_bytes)
        if not one.code.startswith("fusion"):
            return one.size + sum(sizes)
        fused = self._computations[one.called("calls")]
        updates = [
            fused[op.operands[_WRITES_A_PART[op.code]]] for op in fused.values() if op.code in _WRITES_A_PART
        ]
        written = sum(op.size for op in updates) or [*fused.values()][-1].size
        return written + sum(self._read(name, fused) for name, op in fused.items() if op.code == "parameter")

    def _read(self, name: str, body: dict) -> int:
        """How much of an array its users read."""
        total = 0
        for user, op in body.items():
            if name not in op.operands:
                continue
            if op.code == "bitcast":
                total += self._read(user, body)
            elif op.operands[0] == name and op.code in {*_READS_A_PART, *_WRITES_A_PART}:
                total += op.size * (op.code in _READS_A_PART)
            else:
                return body[name].size
        return min(total, body[name].size)


def _bytes(shape: str) -> int:
    return sum(
        math.prod(int(side) for side in sides.split(",") if side) * int(re.sub(r"\D", "", kind) or 8) // 8
        for kind, sides in _ARRAY.findall(shape)
    )
