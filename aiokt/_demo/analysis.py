"""The code that the demo deploys: an ordinary function, which finds a file's most tangled function."""

import ast
from dataclasses import dataclass

import aiokt as kt

BRANCHES = (ast.If, ast.IfExp, ast.For, ast.While, ast.ExceptHandler, ast.BoolOp, ast.match_case)


@dataclass
class Finding:
    score: int
    function: str
    file: str
    replica: str | None


def branches(function: ast.FunctionDef) -> int:
    return sum(isinstance(node, BRANCHES) for node in ast.walk(function))


def lines(function: ast.FunctionDef) -> int:
    return (function.end_lineno or function.lineno) - function.lineno + 1


MEASURE = branches


def analyse(file: str, source: bytes, verbose: bool = False) -> Finding:
    functions = [node for node in ast.parse(source, file).body if isinstance(node, ast.FunctionDef)]
    if verbose:
        print(f"{file} has {len(functions)} functions; counting their {MEASURE.__name__}")
    score, name = max(((MEASURE(function), function.name) for function in functions), default=(0, ""))
    return Finding(score, name, file, kt.context().replica)
