"""From a reply to a candidate, and the screen. Code is parsed here, and never run."""

import ast
import re
import warnings

MODULES = {
    *("bisect", "collections", "copy", "dataclasses", "functools", "heapq"),
    *("itertools", "math", "operator", "re", "string", "typing"),
}
BANNED_CALLS = {
    *("__import__", "compile", "eval", "exec", "exit"),
    *("globals", "input", "locals", "open", "quit"),
}
BANNED_OWNERS = {
    *("builtins", "ctypes", "importlib", "multiprocessing", "os", "pathlib"),
    *("pickle", "shutil", "signal", "socket", "subprocess", "sys"),
}


def parse(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def extract(reply: str) -> str | None:
    text = reply.rpartition("</think>")[2].replace("\r\n", "\n")
    if fenced := re.search(r"```(?:[\w+-]*[ \t]*\n)?(.*?)```", text, re.DOTALL):
        text = fenced[1]
    if start := re.search(r"^[ \t]*(def|class|from|import) ", text, re.MULTILINE):
        text = text[start.start() :]
    lines = text.split("\n")
    prefixes = ("\n".join(lines[:end]).strip() + "\n" for end in range(len(lines), 0, -1))
    return next(filter(defines_transform, prefixes), None)


def defines_transform(code: str) -> bool:
    tree = parse(code)
    return tree is not None and any(
        isinstance(node, ast.FunctionDef)
        and node.name == "transform"
        and len(node.body) > (ast.get_docstring(node) is not None)
        for node in tree.body
    )


def passes_screen(code: str) -> bool:
    """It is no security boundary: the sandbox is."""
    tree = parse(code)
    return tree is not None and not any(map(is_banned, ast.walk(tree)))


def is_banned(node: ast.AST) -> bool:
    match node:
        case ast.Import(names):
            return any(alias.name.partition(".")[0] not in MODULES for alias in names)
        case ast.ImportFrom(module, _, level):
            return bool(level) or str(module).partition(".")[0] not in MODULES
        case ast.Call(ast.Name(name)):
            return name in BANNED_CALLS
        case ast.Attribute(ast.Name(name)):
            return name in BANNED_OWNERS
    return False
