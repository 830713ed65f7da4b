"""Checks that each header among the files named includes only what its place allows, and that the models and the
examples use only public names. `./dev lint` calls this."""

import pathlib
import re
import sys

ROOT = pathlib.Path(__file__).resolve().parent.parent
LIBRARY = ROOT / "include" / "tessera"

# Users copy these, so they may use only what users may.
PUBLIC_ONLY = [LIBRARY / "models", ROOT / "examples"]

# A layer includes only itself and those before it.
LAYERS = ["core", "sbp", "device", "comm", "array", "autograd", "op", "tensor", "ops", "inspect", "nn", "parallel", "optim",
          "io", "data", "text", "models", "testing"]

# These see only the families of tuned kernels, and no device's own.
PORTABLE = ["array", "autograd", "op", "tensor", "ops", "nn", "parallel", "optim"]

# What needs a library beyond the standard's stays apart, so that only those who use it need that library.
CONFINED = {
    r"cuda|cublas|cudnn|nccl|thrust/|cub/|tessera/(device/cuda/|comm/nccl/|cuda\.|thrust\.)": r"device/cuda/|comm/nccl/|cuda\.|thrust\.",
    r"mpi\.h|tessera/(comm/mpi/|mpi\.)": r"comm/mpi/|mpi\.",
    r"nlohmann/|tessera/io/": r"io/|text/|models/(\w+_pretrained|llama_config)\.",
    r"jpeglib|jerror|png\.h|zlib|tessera/data/(?!loader|dataset\.|random\.)": r"data/",
    r"tessera/data/": r"data/|text/",
    r"pcre2|utf8proc|tessera/text/": r"text/",
    r"webp/|tessera/data/webp\.": r"data/webp\.",
}


def objections(header, text):
    """What is wrong with the includes in `text`, that of `header`, a path from include/tessera."""
    layer = header.split("/")[0] if "/" in header else None
    if layer and layer not in LAYERS:
        yield f"{layer} is no layer. Add it to .ci/layers.py and docs/architecture.md"
        return
    for name in re.findall(r'^\s*#\s*include [<"](.*)[>"]', text, re.MULTILINE):
        ours = re.match(r"tessera/([^/]*)", name)
        if ".." in name or (not ours and name.endswith(".hpp") and "/" not in name):
            yield f"write {name} as <tessera/...>"
        if layer and ours and ours[1] not in LAYERS[: LAYERS.index(layer) + 1]:
            yield f"{name} is above the layer {layer}. Move what both need down"
        if layer in PORTABLE and re.match(r"tessera/device/cpu/(?!policy)", name):
            yield f"{name} is one device's. Include the family's header from device/"
        for library, homes in CONFINED.items():
            if re.match(library, name) and not re.match(homes, header):
                yield f"{name} would make all who include this need an optional library"


def private_names():
    """The ways into `detail`: its name, and the friends that hand out a public class's insides."""
    friend = re.compile(r"\bfriend (?=[^;{]*detail::)[^(;{]*?(\w+)\(")
    return {"detail"} | {name for header in LIBRARY.rglob("*.hpp") for name in friend.findall(header.read_text())}


def private_uses(text, private):
    """The private names in the C++ `text`, whose comments and strings do not count."""
    code = re.sub(r'//.*|"(\\.|[^"\\\n])*"', "", text)
    for name in sorted(private & set(re.findall(r"\w+", code))):
        yield f"{name} is private. Use public names, and publish what is missing, in tessera::kit if ops need it"


def main():
    private = private_names()
    for code in "detail::fail()", "using namespace tessera::detail;", "variable_of(x)", "#include <tessera/ops/detail/x.hpp>":
        assert list(private_uses(code, private))
    assert not list(private_uses('kit::fail("detail");  // In detail.', private))
    assert list(objections("sbp/x.hpp", "#include <tessera/tensor/tensor.hpp>"))
    assert list(objections("tessera.hpp", "#include <tessera/io/load.hpp>"))
    assert list(objections("ops/x.hpp", "#include <cudnn.h>"))
    assert list(objections("ops/x.hpp", "#include <tessera/device/cpu/gemm.hpp>"))
    named = [pathlib.Path(name).resolve() for name in sys.argv[1:]]
    files = [file for file in named if file.is_relative_to(LIBRARY)]
    found = [f"{file}: {text}" for file in files for text in objections(str(file.relative_to(LIBRARY)), file.read_text())]
    copied = [file for file in named if any(map(file.is_relative_to, PUBLIC_ONLY))]
    found += [f"{file}: {text}" for file in copied for text in private_uses(file.read_text(), private)]
    sys.exit("\n".join(found) or 0)


main()
