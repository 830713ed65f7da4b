"""check.py FILE.ptx: fails unless the kernels of dense.cu move their data 16 bytes at a time."""

import re
import sys

# A pattern of a kernel's mangled name, and the 16-byte loads and stores that a thread needs. Tails and tables may take
# single elements beside them.
KERNELS = {
    "MapPack.*Combine": (2, 1),
    "MapPack.*Identity": (1, 1),
    "FoldTerms": (1, 0),
    "NormForward": (4 * 7, 4 * 2),
    "NormBackward": (4 * 7, 4 * 2),
    "SoftmaxOfRows": (4 * 2, 4),
    "SoftmaxGradientOfRows": (4 * 4, 4),
    "MeasureRows": (4, 0),
    "LossGradientOfRows": (4, 4),
    "PickRowVector": (1, 1),
    "SumRowVectors": (8, 1),
    "AttendForward": (2 * 3 + 4 * 2, 2),
    "AttendQueryGradient": (2 * 5 + 4 * 2 + 4 * 2, 2),
    "AttendKeyGradient": (2 * 6 + 4 * 2, 2 * 2),
    "AttendBiasGradient": (2 * 4 + 4 * 2, 4),
    "TransposeTilesItLi8E": (2, 2),
    "DeviationTerms.*Lm8E": (4, 0),
    "NormalizePack.*Lm8E": (2 * 2, 2 * 1),
    "GradientSumTerms.*Lm8E": (4 * 2, 0),
    "InputGradientPack.*Lm8E": (2 * 2, 2 * 2),
    "FoldMaximum.*Lm8E": (1, 3),
    "FoldWinners.*Lm8E": (3, 1),
    "UpdateKernel": (8, 7),
    "ScaleElements": (1, 1),
    "SumSquares": (1, 0),
}


def vector_accesses(body):
    """The kind and the bytes of each access of several lanes to global memory."""
    found = re.findall(r"\b(ld|st)(?:\.global)?(?:\.nc|\.wb)?\.v(\d)\.[a-z](\d+)", body)
    return [(kind, int(lanes) * int(bits) // 8) for kind, lanes, bits in found]


def faults_of(body, loads, stores):
    accesses = vector_accesses(body)
    if narrow := [access for access in accesses if access[1] < 16]:
        yield f"{len(narrow)} vector accesses below 16 bytes"
    for kind, wanted in (("ld", loads), ("st", stores)):
        if (got := accesses.count((kind, 16))) < wanted:
            yield f"{got} {kind} of 16 bytes, not {wanted}"
    if ".local" in body:
        yield "arrays in local memory"


def main(path):
    with open(path) as file:
        entries = re.findall(r"\.entry (\w+)\((.*?)\n}\n", file.read(), re.S)
    faults = []
    for pattern, wanted in KERNELS.items():
        bodies = [body for name, body in entries if re.search(pattern, name)]
        faults += [f"{pattern}: {fault}" for body in bodies for fault in faults_of(body, *wanted)]
        if not bodies:
            faults.append(f"{pattern}: no such kernel")
    return "\n".join(faults) or None


sys.exit(main(sys.argv[1]))
