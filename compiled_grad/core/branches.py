"""What a frame of the user's is about to do with the answer that it is asking for.

This only chooses between a guard, a run-time check and a refusal, so a wrong guess makes no number wrong.
"""

import ast
import bisect
import dis
import itertools
import linecache
import re
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType

from ..ir.context import users_frame

_BRANCH = re.compile(r"POP_JUMP\w*_IF_(TRUE|FALSE)")
_EXIT = re.compile(r"RETURN|YIELD|RAISE|RERAISE|FOR_ITER|\w*JUMP_BACKWARD")
_OPERATOR = re.compile(r"BINARY_OP|COMPARE_OP|UNARY_|TO_BOOL|EXTENDED_ARG")
_KEEPS_TRUTH = ("TO_BOOL", "COPY", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "JUMP_FORWARD")
_CHECKS = ("_assert", "_check")
# The answers that built-in functions return as their own. After any other, they ask the next item.
_PASSED_ON = {"bool": (False, True), "all": (False,), "any": (True,)}


@lru_cache(maxsize=1 << 8)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _position(steps: list[dis.Instruction], offset: int) -> int:
    return bisect.bisect(steps, offset, key=lambda step: step.offset) - 1


def _now(frame: FrameType) -> tuple[list[dis.Instruction], int]:
    steps = _instructions(frame.f_code)
    position = _position(steps, frame.f_lasti)
    return steps, position + (steps[position].opname == "PRECALL")


def _always_reaches(
    goal: Callable[[dis.Instruction], bool],
    steps: list[dis.Instruction],
    start: int,
    truth: bool | None = None,
) -> bool:
    """On every path. `truth` is that of the value on top of the stack, if it is known."""
    paths, seen = [(start, truth, dict[str, bool | None]())], set()
    while paths:
        position, truth, variables = paths.pop()
        if goal(step := steps[position]) or (position, truth) in seen:
            continue
        if _EXIT.match(step.opname):
            return False
        seen.add((position, truth))
        following = [position + 1]
        if step.opcode in dis.hasjrel:
            target, branch = _position(steps, step.argval), _BRANCH.match(step.opname)
            if branch and truth is not None:
                following = [target] if truth == (branch[1] == "TRUE") else following
            else:
                following = [target] + following * (step.opname != "JUMP_FORWARD")
        if step.opname == "UNARY_NOT":
            truth = None if truth is None else not truth
        elif step.opname == "STORE_FAST":
            truth, variables = None, variables | {step.argval: truth}
        elif step.opname == "STORE_FAST_LOAD_FAST":
            variables = variables | {step.argval[0]: truth}
            truth = variables.get(step.argval[1])
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, bool):
            truth = step.argval
        elif step.opname not in _KEEPS_TRUTH:
            truth = variables.get(step.argval) if step.opname.startswith("LOAD_FAST") else None
        paths += ((later, truth, variables) for later in following)
    return True


def _fails_assertion(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_ASSERTION_ERROR" or step.argrepr.strip("NUL +") == "AssertionError"


def failing_answer(caller: FrameType) -> bool | None:
    """The answer to `bool` that would fail an assertion, if there is one."""
    steps, position = _now(frame := users_frame(caller))
    step, answers = steps[position], _PASSED_ON["bool"]
    if step.opname.startswith("CALL") and frame is caller:
        answers = _PASSED_ON.get(_callee(steps, step), ())
    # From Python 3.13 on, a comparison may call `bool` itself.
    position += step.opname.startswith("CALL") or step.argrepr.startswith("bool(")
    failing = [x for x in (False, True) if _always_reaches(_fails_assertion, steps, position, x)]
    return failing[0] if len(failing) == 1 and failing[0] in answers else None


def _callee(steps: list[dis.Instruction], call: dis.Instruction) -> str:
    """The name with which the call's expression begins."""
    start = call.positions and call.positions[::2]
    names = (x for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return next((x.argval for x in names if x.positions and x.positions[::2] == start), "")


def assertion_message(caller: FrameType) -> str:
    """That of the `assert` which is running, as far as it can be had without running any of its code."""
    frame = users_frame(caller)
    for lines, message in _messages("".join(linecache.getlines(frame.f_code.co_filename))):
        if frame.f_lineno in lines:
            parts = message.values if isinstance(message, ast.JoinedStr) else [message]
            text = "".join(_shown(part, frame) for part in parts)
            return text.replace("{detail}", "{ detail }")  # or a failed check would put its number there
    return "an assertion failed"


@lru_cache(maxsize=8)
def _messages(source: str) -> list[tuple[range, ast.expr]]:
    try:
        found = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assert))
    except SyntaxError:  # a notebook's cell, or a file that is being edited
        return []
    return [(range(node.lineno, (node.end_lineno or 0) + 1), node.msg) for node in found if node.msg]


def _shown(part: ast.expr, frame: FrameType) -> str:
    """A variable that holds a string or an integer is filled in. Any other expression stays as written."""
    if isinstance(part, ast.Constant):
        return str(part.value)
    text = ast.unparse(part.value if isinstance(part, ast.FormattedValue) else part)
    value = frame.f_locals.get(text, frame.f_globals.get(text))
    return str(value) if type(value) in (str, int) else f"{{{text}}}"


def is_raising(frame: FrameType) -> bool:
    return _always_reaches(lambda step: step.opname == "RAISE_VARARGS", *_now(frame))


def is_asserted(caller: FrameType) -> bool:
    """Whether it is within the test of an `assert`, of an `if` that only raises, or of `_check`."""
    steps, position = _now(users_frame(caller))
    earlier = itertools.takewhile(lambda step: step.opname != "POP_TOP", reversed(steps[:position]))
    if any(step.argval in _CHECKS and step.opname != "LOAD_CONST" for step in earlier):
        return True
    for before, step in itertools.pairwise(steps[position:]):
        is_discarded = step.opname == "POP_TOP" and before.opname.startswith("CALL")
        if is_discarded or step.opname.startswith("STORE") or _EXIT.match(step.opname):
            return step.opname == "RAISE_VARARGS" or _is_pytests(step)
    return False


def _is_pytests(step: dis.Instruction) -> bool:
    """It spreads an assertion over variables of its own."""
    return step.opname.startswith("STORE") and step.argrepr.startswith("@py_assert")


def is_condition(caller: FrameType) -> bool:
    """Whether the result of this call of the user's goes to a branch, by way of operators and `abs` alone."""
    if users_frame(caller) is not caller:
        return False
    steps, position = _now(caller)
    above = 0  # the values on top of it on the stack
    for step in steps[position + 1 :]:
        if step.opcode in dis.hasjrel:
            return above == 0 and bool(_BRANCH.match(step.opname))
        above += dis.stack_effect(step.opcode, step.arg)
        if above <= 0 and not (
            _OPERATOR.match(step.opname) or ("CALL" in step.opname and _callee(steps, step) == "abs")
        ):
            return step.opname == "SWAP" or _is_pytests(step)  # the first as in `0 < x < 1`
        above = max(above, 0)
    return False
