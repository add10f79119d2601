"""Decodes machine code. disassembly.py runs this as a child, with a machine's name.

Each line in is a task and a function in hexadecimal, and each line out the answer as JSON.
"""

import json
import sys

import capstone

_MACHINES = {
    "EM_X86_64": (capstone.CS_ARCH_X86, capstone.CS_MODE_64),
    "EM_AARCH64": (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
}
_RETURNS = {"ret", "repz ret", "bnd ret", "retaa", "retab"}
_JUMPS = {"jmp", "bnd jmp", "b", "br"}


def _releases_frame(mnemonic: str, operands: str) -> bool:
    return (
        mnemonic in ("pop", "leave", "autiasp")
        or (mnemonic == "add" and operands.startswith(("rsp,", "sp,")))
        or (mnemonic == "ldp" and "[sp]," in operands)
    )


def exit_offsets(code: bytes, machine: str) -> list[int]:
    """Where in `code`, a whole function, it returns or makes a tail call.

    A probe in the middle of an instruction would corrupt the job, so unless every byte decodes
    there is no answer.
    """
    if machine not in _MACHINES:
        return []
    exits, decoded, frame_released = [], 0, False
    for at, size, mnemonic, operands in capstone.Cs(*_MACHINES[machine]).disasm_lite(code, 0):
        leaves = mnemonic in _JUMPS and frame_released and not _is_inside(operands, len(code))
        if leaves or mnemonic in _RETURNS:
            exits.append(at)
        frame_released = _releases_frame(mnemonic, operands)
        decoded = at + size
    return exits if decoded == len(code) else []


def _is_inside(target: str, size: int) -> bool:
    try:
        return 0 <= int(target.lstrip("#"), 0) < size
    except ValueError:  # Through a register or memory.
        return False


def start_offsets(code: bytes, machine: str) -> list[int]:
    """The first push or jump, which are cheap to probe, if each call passes it exactly once."""
    if machine != "EM_X86_64":
        return [0]
    instructions = list(capstone.Cs(*_MACHINES[machine]).disasm_lite(code, 0))
    for at, _, mnemonic, operands in instructions:
        if mnemonic in ("push", "call", *_RETURNS, *_JUMPS) or mnemonic[0] == "j":
            is_cheap = mnemonic == "push" or (mnemonic[0] == "j" and operands.startswith("0x"))
            loops = any(m[0] == "j" and _is_inside(to, at + 1) for _, _, m, to in instructions)
            is_whole = sum(size for _, size, _, _ in instructions) == len(code)
            return [at if is_cheap and is_whole and not loops else 0]
    return [0]


def listing(code: bytes, machine: str) -> str:
    if machine not in _MACHINES:
        return ""
    instructions = capstone.Cs(*_MACHINES[machine]).disasm_lite(code, 0)
    return "\n".join(f"{mnemonic} {operands}" for _, _, mnemonic, operands in instructions)


if __name__ == "__main__":
    tasks = {"EXITS": exit_offsets, "START": start_offsets, "listing": listing}
    for task, code in map(str.split, sys.stdin):
        print(json.dumps(tasks[task](bytes.fromhex(code[2:]), sys.argv[1])))
