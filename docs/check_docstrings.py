"""Lint the docstrings of the public API: python docs/check_docstrings.py.

Unlike ruff's rules, which apply per file, this follows the exported names and inherited methods.
The source is parsed, not imported.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
# Their methods are hooks that the base class documents, so only the constructors are checked.
INTEGRATIONS = (
    "integrations.lightning.BDRCallback",
    "integrations.transformers.BDRTrainer",
    "integrations.trl.BDRSFTTrainer",
)
NAMES_REQUIRING_EXAMPLE = {
    "BDR",
    "BDRClassifier",
    "ClusterTreeClassifier",
    "cross_entropy",
    "filter",
    "find_label_issues",
    "linear_cross_entropy",
}
ARRAY_ANNOTATION = re.compile(r"Tensor|Array|ndarray|Indices")
SHAPE_DESCRIPTION = re.compile(r"\[.*]|shape|scalar", re.I | re.S)


def check_call(function: griffe.Function, docstring: griffe.Docstring | None) -> Iterator[str]:
    """Yield what `docstring` omits of the parameters, result and exceptions of `function`."""
    if docstring is None:
        yield "no docstring"
        return
    parsed = docstring.parse("google", warnings=False)
    sections = {section.kind.value: section.value for section in parsed}
    descriptions = {arg.name.lstrip("*"): arg.description for arg in sections.get("parameters", [])}
    for parameter in function.parameters:
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        description = descriptions.pop(parameter.name, None)
        if description is None:
            yield f"Args omits {parameter.name}"
        elif ARRAY_ANNOTATION.search(str(parameter.annotation)) and not SHAPE_DESCRIPTION.search(
            description
        ):
            yield f"Args gives no shape for {parameter.name}"
    for name in descriptions:
        yield f"Args lists {name}, which is not a parameter"
    if str(function.returns) != "None" and not {"returns", "yields"} & sections.keys():
        yield "no Returns section"
    has_raise = any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(function.source)))
    if has_raise and "raises" not in sections:
        yield "no Raises section"


def check_object(
    target: griffe.Object, name: str, include_members: bool
) -> Iterator[tuple[griffe.Object, str]]:
    """Yield `(object, problem)` for a function, or for a class and its public members."""
    call = target.all_members.get("__init__") if target.is_class else target
    if call is not None and call.is_function and call.lineno:  # a dataclass's has no source
        yield from ((target, problem) for problem in check_call(call, target.docstring))
    elif target.docstring is None:
        yield target, "no docstring"
    if name in NAMES_REQUIRING_EXAMPLE and not (
        target.docstring and ">>>" in target.docstring.value
    ):
        yield target, "no Example in doctest style"
    if include_members and target.is_class:
        for member_name, member in target.all_members.items():
            is_callable = member.is_function or "property" in member.labels
            if is_callable and not member_name.startswith("_"):
                yield from check_object(find_documented_member(target, member_name), "", False)


def find_documented_member(owner: griffe.Class, name: str) -> griffe.Object:
    """Return the first definition of `name` in the MRO that has a docstring, as Sphinx does."""
    members = [cls.members[name] for cls in (owner, *owner.mro()) if name in cls.members]
    return next((member for member in members if member.docstring), members[0])


def get_definition(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if member.is_alias else member


def main() -> int:
    package = griffe.load("fastbdr", search_paths=[ROOT], allow_inspection=False)
    exports = [name for name in package.exports if not name.startswith("_")]
    problems = {
        f"{target.filepath.relative_to(ROOT)}:{target.lineno}: {target.name}: {problem}": None
        for name in (*exports, *INTEGRATIONS)
        for target, problem in check_object(get_definition(package[name]), name, name in exports)
    }
    print(*problems, f"{len(problems)} docstring problems", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
