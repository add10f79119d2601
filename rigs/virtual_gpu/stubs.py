"""Completes the libraries with every other symbol that a wheel of PyTorch asks of NVIDIA's.

A generated function that only sets something up succeeds. Any other says that it is missing, and
fails.
"""

import hashlib
import re
import subprocess
from collections import defaultdict
from functools import cache
from pathlib import Path

from support.paths import CACHE, one_at_a_time
from virtual_gpu.libraries import library
from virtual_gpu.wheel import cuda_wheel, requirements

_VENDOR = re.compile(r"lib(cu|nv|nccl)")
# Whose a symbol is that carries no soname as its version. The first match wins.
_OWNERS = {
    "libnccl": r"p?nccl",
    "libcufile": r"cuFile",
    "libcusparseLt": r"cusparseLt",
    "libcudnn": r"cudnn",
    "libnvshmem_host": r"nvshmem",
    "libnvToolsExt": r"nvtx",
    "libnvidia-ml": r"nvml",
    "libcudart": r"(__)?cuda[A-Z]",
    "libcuda": r"cu[A-Z]",
}
_HARMLESS = re.compile(
    r"__cuda(Register|Unregister|InitModule)|nvtx|cudaProfiler|cuLogs"
    r"|cu(da)?(Func|Kernel)Set|cudaHost(Register|Unregister)|cudaUserObject|cudaGraphRetainUser"
    r"|cuptiActivity(SetAttribute|Enable\w)|cuptiEnableCallback"
    r"|cublas\w*Set(Attribute|Workspace|SmCount)"
    r"|nccl(CommFinalize|CommRegister|CommDeregister|RedOpDestroy)"
)
_PRELUDE = """#include <stdio.h>
// 801 is cudaErrorNotSupported, and an error in the other libraries too.
__attribute__((unused)) static int missing(const char *name)
{
    fprintf(stderr, "virtual GPU: %s is not implemented\\n", name);
    return 801;
}
"""


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _wanted(torch):
    """For each soname, its symbols and the version of each."""
    files = sorted([*torch.glob("lib/*.so*"), *torch.glob("*.so")])
    needed = set(re.findall(r"\(NEEDED\).*\[(.+)\]", _output("readelf", "-d", *files)))
    needed = {name for name in needed if _VENDOR.match(name)} - {file.name for file in files}
    sonames = {name.partition(".so")[0]: name for name in (*needed, "libcuda.so.1")}
    sonames["libnvidia-ml"] = "libnvidia-ml.so.1"
    listing = _output("nm", "-Du", "--with-symbol-versions", *files)
    symbols = set(re.findall(r" U (\w+)(?:@+(\S+))?", listing))
    # PyTorch looks these up at run time, and insists on most.
    looked_up = (torch / "include/c10/cuda/driver_api.h").read_text()
    symbols |= {(name, "") for name in re.findall(r"\b_\(((?:cu|nvml)\w+)", looked_up)}
    wanted = {soname: {} for soname in sonames.values()}
    for name, version in sorted(symbols):
        owner = next((stem for stem, prefix in _OWNERS.items() if re.match(prefix, name)), None)
        if soname := version if version in wanted else sonames.get(owner):
            wanted[soname][name] = version
    return wanted


def _kept(text, suffix):
    path = (
        CACHE / "native" / "generated" / (hashlib.sha256(text.encode()).hexdigest()[:16] + suffix)
    )
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def _complete(soname, symbols, flags):
    # Weak, so that a function with a body of its own wins.
    source = _PRELUDE + "".join(
        f"__attribute__((weak)) int {name}(void) "
        f"{{ return {0 if _HARMLESS.match(name) else 'missing(__func__)'}; }}\n"
        for name in symbols
    )
    versions = defaultdict(list)
    for name, version in symbols.items():
        versions[version].append(name)
    script = "".join(f"{v} {{ {'; '.join(names)}; }};\n" for v, names in versions.items() if v)
    if script:
        flags = [*flags, f"-Wl,--version-script={_kept(script, '.map')}"]
    return library(soname, *flags, more_sources=[_kept(source, ".c")])


def _nccl_version(wheel):
    """That of the NCCL which the wheel was built with."""
    [pin] = (r.specifier for r in requirements(wheel) if r.name.startswith("nvidia-nccl"))
    major, minor, patch = map(int, re.findall(r"\d+", str(pin))[:3])
    return major * 10000 + minor * 100 + patch


@cache
def libraries_for(release):
    """The folder to put on LD_LIBRARY_PATH."""
    wheel, here = cuda_wheel(release), Path(__file__).parent
    sources = sorted([*here.glob("*/*.[ch]"), here / "stubs.py", here / "libraries.py"])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    folder = CACHE / "virtual-gpu" / f"{release}-{digest}"
    with one_at_a_time(folder.parent):
        if not folder.exists():
            flags = [f"-DVERSION={_nccl_version(wheel)}"]
            built = [_complete(*pair, flags) for pair in _wanted(wheel / "torch").items()]
            partial = folder.with_name(f"{folder.name}.partial")
            partial.mkdir(parents=True, exist_ok=True)
            for path in built:
                (partial / path.name).write_bytes(path.read_bytes())
            partial.rename(folder)
    return folder
