"""Decodes machine code. disassembly.py runs this as a child, with a task and a machine's name.

Each line in is a function in hexadecimal, and each line out the task's answer for it, as JSON.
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


def listing(code: bytes, machine: str) -> str:
    if machine not in _MACHINES:
        return ""
    instructions = capstone.Cs(*_MACHINES[machine]).disasm_lite(code, 0)
    return "\n".join(f"{mnemonic} {operands}" for _, _, mnemonic, operands in instructions)


if __name__ == "__main__":
    task = {"exits": exit_offsets, "listing": listing}[sys.argv[1]]
    for line in sys.stdin:
        print(json.dumps(task(bytes.fromhex(line), sys.argv[2])))
