"""The reference reads as the rules: its docstrings name them, and its checks of legality stand apart."""

import ast
import re
from pathlib import Path

from kvconform import contract, reference
from kvconform.conformance.catalog import COMPONENTS, RULES

NOT_BEHAVIOUR = {"call.completes", "call.in-time", "call.inputs-unchanged", "call.no-crash", "call.signature"}
"""Every line of the reference keeps these, and none implements them."""
ONLY_FOR_FAST_CODE = re.compile(r"kernel\..*|call\.no-wait|tiers\.threads")
"""The reference has no kernels, no device to wait for, and no threads of its own."""
WITHOUT_A_RULE = {"available_and_evictable_str", "debug_print", "get_kvcache"}
WITHOUT_A_RULE |= {"is_chunk_cache", "supports_mamba", "supports_swa"}
"""These methods give a line for a log, or say how the component was built."""


def parse(package) -> dict[str, ast.Module]:
    folder = Path(package.__file__).parent
    return {str(path.relative_to(folder)): ast.parse(path.read_text()) for path in sorted(folder.rglob("*.py"))}


def nodes_of(modules: dict[str, ast.Module], *kinds: type) -> list[tuple[str, ast.AST]]:
    return [(file, node) for file, module in modules.items() for node in ast.walk(module) if isinstance(node, kinds)]


def rules_named_by(node: ast.AST) -> list[str]:
    ending = re.search(r"(?:^|\s)Rules: (.*)", ast.get_docstring(node) or "", re.DOTALL)
    return re.split(r",\s+", ending[1].removesuffix(".")) if ending else []


MODULES = parse(reference)
BEHAVIOUR = {file: module for file, module in MODULES.items() if Path(file).stem != "preconditions"}
NAMED = {
    rule for _, node in nodes_of(MODULES, ast.Module, ast.ClassDef, ast.FunctionDef) for rule in rules_named_by(node)
}


def test_every_named_rule_exists():
    assert sorted(NAMED - RULES.keys()) == []


def test_every_rule_about_behaviour_is_named():
    assert [
        rule for rule in RULES if rule not in NAMED | NOT_BEHAVIOUR and not ONLY_FOR_FAST_CODE.fullmatch(rule)
    ] == []


def test_every_method_of_the_contract_or_behind_an_operation_names_a_rule():
    protocols = [node for _, node in nodes_of(parse(contract), ast.ClassDef) if is_protocol(node)]
    names = {method.name for protocol in protocols for method in protocol.body if isinstance(method, ast.FunctionDef)}
    names |= {operation for component in COMPONENTS.values() for operation in component.operations}
    methods = [
        (file, node)
        for file, node in nodes_of(BEHAVIOUR, ast.FunctionDef)
        if node.name in names - WITHOUT_A_RULE and "abstractmethod" not in map(ast.unparse, node.decorator_list)
    ]
    assert len(methods) > 200
    assert [f"{file}:{node.lineno} {node.name}" for file, node in methods if not rules_named_by(node)] == []


def is_protocol(node: ast.ClassDef) -> bool:
    return any(ast.unparse(base).startswith("Protocol") for base in node.bases)


def test_only_preconditions_refuse_a_call():
    refusals = [
        f"{file}:{node.lineno}"
        for file, node in nodes_of(BEHAVIOUR, ast.Call)
        if re.fullmatch(r"require(_\w+)?|(.*\.)?IllegalCallError", ast.unparse(node.func))
    ]
    assert refusals == []
