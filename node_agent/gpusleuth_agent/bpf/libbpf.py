"""The few functions of libbpf.so.1 that the agent calls.

bcc would need a compiler and kernel headers on every node, and no maintained Python binding to
libbpf exists, so this one is ctypes.
"""

import ctypes
import logging
import os
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from gpusleuth_agent.runtime.health import Unavailable

log = logging.getLogger(__name__)

SONAME = "libbpf.so.1"
_PrintCallback = ctypes.CFUNCTYPE(c_int, c_int, c_char_p, c_void_p)
_WARNING = 0

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "bpf_enable_stats": (c_int, c_int),
    "bpf_link__destroy": (c_int, c_void_p),
    "bpf_map__fd": (c_int, c_void_p),
    "bpf_map__key_size": (c_uint32, c_void_p),
    "bpf_map__max_entries": (c_uint32, c_void_p),
    "bpf_map__reuse_fd": (c_int, c_void_p, c_int),
    "bpf_map__set_initial_value": (c_int, c_void_p, c_void_p, c_size_t),
    "bpf_map__set_max_entries": (c_int, c_void_p, c_uint32),
    "bpf_map__type": (c_int, c_void_p),
    "bpf_map__value_size": (c_uint32, c_void_p),
    "bpf_map_delete_elem": (c_int, c_int, c_void_p),
    "bpf_map_get_next_key": (c_int, c_int, c_void_p, c_void_p),
    "bpf_map_lookup_and_delete_batch": (c_int, c_int, *[c_void_p] * 6),
    "bpf_map_lookup_elem": (c_int, c_int, c_void_p, c_void_p),
    "bpf_map_update_elem": (c_int, c_int, c_void_p, c_void_p, c_uint64),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__find_map_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__next_program": (c_void_p, c_void_p, c_void_p),
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_program__attach": (c_void_p, c_void_p),
    "bpf_program__attach_uprobe_opts": (c_void_p, c_void_p, c_int, c_char_p, c_size_t, c_void_p),
    "bpf_program__fd": (c_int, c_void_p),
    "bpf_program__name": (c_char_p, c_void_p),
    "bpf_program__section_name": (c_char_p, c_void_p),
    "bpf_program__set_autoload": (c_int, c_void_p, c_bool),
    "bpf_program__set_expected_attach_type": (c_int, c_void_p, c_int),
    "libbpf_num_possible_cpus": (c_int,),
    "libbpf_probe_bpf_helper": (c_int, c_int, c_int, c_void_p),
    "libbpf_set_print": (c_void_p, _PrintCallback),
}


def _log_warning(level: int, template: bytes, arguments: int) -> int:
    if level == _WARNING and log.isEnabledFor(logging.DEBUG):
        text = ctypes.create_string_buffer(1 << 24)  # It may be the verifier's whole log.
        ctypes.CDLL(None).vsnprintf(text, c_size_t(len(text)), template, c_void_p(arguments))
        log.debug("%s", text.value[-4000:].decode(errors="replace").rstrip())
    return 0


_print_callback = _PrintCallback(_log_warning)


@cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(SONAME, use_errno=True)
    except OSError:
        raise Unavailable(
            f"{SONAME} is not installed",
            "install it with `apt-get install libbpf1` or `dnf install libbpf`",
        ) from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    loaded.libbpf_set_print(_print_callback)
    return loaded


def checked(result: int | None) -> int:
    """libbpf fails with a null pointer or a negative number, and sets errno either way."""
    if result is None or result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
