"""Builds the mock for the installed PyTorch, once, into the user's cache folder."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs
import torch

SOURCES = Path(__file__).parent
TORCH = Path(torch.__file__).parent
CUDA_HEADERS = TORCH.parent / "nvidia/cu13/include"
TRITON = TORCH.parent / "triton/backends/nvidia"

CALLERS = "libtorch_cuda.so", "libc10_cuda.so", "libtorch_python.so", "libcaffe2_nvrtc.so"
REPLACED = re.compile(r"__cuda|cuda[A-Z]|cublas|cudnn|cu[A-EG-Z]|cuFunc")
NEEDS_NO_DEVICE = re.compile(r"GetError|GetVersion|GetCudartVersion|GetProperty|LastErrorString")
CREATES = re.compile(r"^cudnnCreate|Create(_v2)?$")
LAUNCHES = re.compile(
    r"Launch|emm|(Matmul|Forward|ForwardTrainingEx|Backward(Ex|Data|Filter)|Execute)$"
)


def missing():
    """What the mock needs and this machine lacks, in words, or else None."""
    if sys.platform != "linux":
        return "Linux"
    if not (torch.version.cuda or "").startswith("13.") or not CUDA_HEADERS.exists():
        return "PyTorch's wheel for CUDA 13"
    if not TRITON.exists():
        return "Triton"
    return next((tool for tool in ("g++", "gcc", "nm") if not shutil.which(tool)), None)


def environment():
    """The variables under which a new process runs on the mock."""
    folder = built()
    return {
        "MOCK_LIB": str(folder),
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TORCH_CUDNN_V8_API_DISABLED": "1",  # only the older convolution interface is modelled
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # What is compiled, tuned or measured here must never serve a real GPU.
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "AUTOREMAT_CACHE_DIR": os.environ.get("AUTOREMAT_CACHE_DIR", str(folder / "autoremat")),
    }


def built():
    texts = [path.read_text() for path in sorted([*SOURCES.glob("*.cpp"), Path(__file__)])]
    key = hashlib.sha256(repr((str(TORCH), torch.__version__, texts)).encode()).hexdigest()[:16]
    folder = platformdirs.user_cache_path("autoremat-mockgpu", ensure_exists=True) / key
    if not (folder / "values.so").exists():
        print(f"Building the mock GPU in {folder}", file=sys.stderr)
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for build in (_driver, _values):
                library = build(Path(scratch))
                library.replace(folder / library.name)
    return folder


def _driver(folder):
    objects = [folder / "runtime.o", folder / "libraries.o"]
    for each in objects:
        source, headers = SOURCES / f"{each.stem}.cpp", (CUDA_HEADERS, TRITON / "include")
        _run("g++", "-O1", "-fPIC", "-c", source, *(f"-I{x}" for x in headers), "-o", each)
    stubs = map(_stub, sorted(_called() - _symbols("--defined-only", *objects)))
    prelude = "#include <stdlib.h>", "extern long mock_launches;"
    (folder / "stubs.c").write_text("\n".join([*prelude, *stubs]))
    _run("gcc", "-fPIC", "-c", folder / "stubs.c", "-o", folder / "stubs.o")
    library = folder / "libcuda.so.1"
    link = "-shared", f"-Wl,-soname,{library.name}"
    _run("g++", *link, *objects, folder / "stubs.o", "-ldl", "-o", library)
    return library


def _called():
    """The functions of CUDA, cuBLAS and cuDNN that PyTorch and Triton call."""
    names = _symbols("-D", "--undefined-only", *(TORCH / "lib" / name for name in CALLERS))
    by_triton = re.findall(r"\bcu[A-Z]\w*", (TRITON / "driver.c").read_text())
    names.update(by_triton, (f"{name}_v2" for name in by_triton))
    return {name for name in names if REPLACED.match(name) and not NEEDS_NO_DEVICE.search(name)}


def _stub(name):
    """A function that is not modelled succeeds. One that creates a handle hands out some memory."""
    if CREATES.search(name):
        return f"int {name}(void** handle) {{ *handle = calloc(1, 512); return 0; }}"
    return f"int {name}() {{ {'mock_launches++;' if LAUNCHES.search(name) else ''} return 0; }}"


def _values(folder):
    library, torch_libraries = folder / "values.so", TORCH / "lib"
    source = SOURCES / "values.cpp", f"-I{TORCH / 'include'}"
    link = f"-L{torch_libraries}", f"-Wl,-rpath,{torch_libraries}", "-ltorch_cpu", "-lc10"
    _run("g++", "-std=c++20", "-fPIC", "-shared", *source, *link, "-o", library)
    return library


def _symbols(*arguments):
    return set(re.findall(r" [A-Za-z] (\w+)", _run("nm", *arguments)))


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
