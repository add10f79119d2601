"""Builds the virtual GPU's libraries against NVIDIA's headers. None of this needs PyTorch."""

import hashlib
from pathlib import Path

from support.native import compile_c, vendor_file

CUDA_12 = "nvidia-cuda-runtime-cu12==12.9.79"
CUDA_13 = "nvidia-cuda-runtime==13.5.76"
CUPTI_13 = "nvidia-cuda-cupti==13.5.76"
NCCL_13 = "nvidia-nccl-cu13==2.32.7"
_HEADERS = {
    12: (CUDA_12, "nvidia-cuda-nvcc-cu12==12.9.86"),
    13: (CUDA_13, "nvidia-cuda-crt==13.5.79"),
}
_LIBRARY_HEADERS = "nvidia-cuda-cccl==13.3.5.0.6"

_HERE = Path(__file__).parent
_ENGINE = [_HERE / "device/engine.c", _HERE / "device/fabric.c"]
RUNTIME_SOURCES = sorted(_HERE.glob("cuda/runtime*.c"))
_SOURCES = {
    "libcuda": [*sorted({*_HERE.glob("cuda/*.c")} - {*RUNTIME_SOURCES}), *_ENGINE],
    "libcudart": RUNTIME_SOURCES,
    "libnccl": sorted(_HERE.glob("nccl/*.c")),
    "libcupti": sorted(_HERE.glob("cupti/*.c")),
    "libcublas": [_HERE / "cublas/cublas.c"],
    "libcublasLt": [_HERE / "cublas/cublas_lt.c"],
}


def cuda_flags(major=13):
    runtime, compiler = _HEADERS[major]
    folders = (
        vendor_file(runtime, "cuda.h").parent,
        vendor_file(compiler, "crt").parent,
        vendor_file(_LIBRARY_HEADERS, "nv/target").parents[1],
    )
    # Each function must keep an address of its own, and a frame, as the real ones do.
    distinct = ("-fno-ipa-icf", "-fno-optimize-sibling-calls", "-pthread")
    # The cache knows only the headers beside the sources.
    shared = b"".join(path.read_bytes() for path in sorted(_HERE.glob("*/*.h")))
    version = f"-DHEADERS={hashlib.sha256(shared).hexdigest()[:8]}"
    return [*(f"-isystem{folder}" for folder in folders), *distinct, version]


def library(soname, *flags, more_sources=()):
    stem, _, version = soname.partition(".so.")
    headers = cuda_flags(12 if (stem, version) == ("libcudart", "12") else 13)
    if stem == "libnccl":
        headers.append(f"-isystem{vendor_file(NCCL_13, 'nccl.h').parent}")
    if stem == "libcupti":
        headers.append(f"-isystem{vendor_file(CUPTI_13, 'cupti.h').parent}")
    sources = [*_SOURCES.get(stem, ()), *more_sources]
    linking = ("-shared", f"-Wl,-soname,{soname}", "-ldl", "-lm")
    return compile_c(soname, sources, *headers, *linking, *flags)


def libcuda():
    return library("libcuda.so.1")


def libcudart():
    return library("libcudart.so.13")


def libnccl(*flags):
    return library("libnccl.so.2", *flags)


def device_program():
    return compile_c("virtual-gpu", sorted(_HERE.glob("device/*.c")), "-lm")
