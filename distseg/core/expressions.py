"""Band arithmetic. An expression is parsed into a tree of allowed operations, and is never passed to `eval`."""

import ast
import keyword
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

lazy import numpy as np
lazy from numpy.typing import NDArray

# Negative reflectances, which atmospheric correction leaves over water, would otherwise give unbounded values.
SPECTRAL_INDICES = {
    "ndvi": "clip((nir - red) / (nir + red), -1, 1)",
    "ndwi": "clip((green - nir) / (green + nir), -1, 1)",
    "mndwi": "clip((green - swir16) / (green + swir16), -1, 1)",
    "ndbi": "clip((swir16 - nir) / (swir16 + nir), -1, 1)",
    "nbr": "clip((nir - swir22) / (nir + swir22), -1, 1)",
    "evi": "clip(2.5 * (nir - red) / (nir + 6 * red - 7.5 * blue + 1), -1, 1)",
    "savi": "clip(1.5 * (nir - red) / (nir + red + 0.5), -1, 1)",
}
REFLECTANCE_INDICES = ("evi", "savi")  # Their constants assume values from 0 to 1.
# These map to the names of NumPy's functions. A function also has its number of arguments.
OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.UAdd: "positive",
}
FUNCTIONS = {
    "abs": ("abs", 1),
    "sqrt": ("sqrt", 1),
    "log": ("log", 1),
    "log10": ("log10", 1),
    "exp": ("exp", 1),
    "min": ("minimum", 2),
    "max": ("maximum", 2),
    "clip": ("clip", 3),
}
SINGULAR_FUNCTIONS = {"divide", "power", "log", "log10", "exp"}  # These can give an infinity from finite arguments.
MAX_EXPRESSION_LENGTH = 2000
MAX_NODE_COUNT = 250
SYNTAX = f"numbers, band names, + - * / **, parentheses and the functions {', '.join(FUNCTIONS)}"


def parse_definitions(value: Any) -> tuple[str, ...]:
    """Normalise the `expression` option: one text ``name=formula``, several, or a mapping from names to formulas."""
    if isinstance(value, Mapping):
        value = [f"{name}={formula}" for name, formula in value.items()]
    definitions = {}
    for text in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        match = re.fullmatch(r"\s*([^\W\d]\w*)\s*=(.*)", str(text), re.DOTALL)
        if not match or match[1].casefold() in definitions:
            raise ValueError("a new name and a formula, such as ratio=nir/red")
        parse_expression(match[2])
        definitions[match[1].casefold()] = f"{match[1]}={match[2].strip()}"
    return tuple(definitions.values())


def parse_expression(text: str) -> ast.expr:
    """Return the tree of `text`, or raise `ValueError` with a description of the accepted expressions."""
    size_error = ValueError(f"a formula of at most {MAX_EXPRESSION_LENGTH:,} characters and {MAX_NODE_COUNT} terms")
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise size_error
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        raise ValueError(f"a formula of {SYNTAX}") from None
    if sum(isinstance(node, ast.expr) for node in ast.walk(tree)) > MAX_NODE_COUNT:
        raise size_error
    if not list_band_names(tree):
        raise ValueError("a formula that names a band")
    return tree


def list_band_names(node: ast.expr) -> list[str]:
    """Return the bands that `node` names, each once. Raise `ValueError` for an operation that is not allowed."""
    if (name := _get_band_name(node)) is not None:
        return [name]
    if isinstance(node, ast.Constant) and type(node.value) in (int, float) and len(str(node.value)) < 100:
        return []
    names = []
    for operand in _split_operation(node)[1]:
        names += list_band_names(operand)
    return list(dict.fromkeys(names))


def substitute_names(text: str, get_replacement: Callable[[str], str]) -> str:
    """Return the expression `text` with each band name replaced by another expression."""

    def substitute(node: ast.expr) -> ast.expr:
        if (name := _get_band_name(node)) is not None:
            return parse_expression(get_replacement(name))
        match node:
            case ast.BinOp(left, operator, right):
                return ast.BinOp(substitute(left), operator, substitute(right))
            case ast.UnaryOp(unary_operator, operand):
                return ast.UnaryOp(unary_operator, substitute(operand))
            case ast.Call(function, arguments):
                return ast.Call(function, list(map(substitute, arguments)))
        return node

    return ast.unparse(substitute(parse_expression(text)))


def quote_band_name(name: str) -> str:
    return name if name.isascii() and name.isidentifier() and not keyword.iskeyword(name) else repr(name)


def evaluate_expression(node: ast.expr, planes: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    """Compute `node` from the values of its bands. An undefined result, such as that of a division by zero, is NaN."""
    if (name := _get_band_name(node)) is not None:
        return planes[name]
    if isinstance(node, ast.Constant):
        return np.array(node.value, np.float64)
    function_name, operands = _split_operation(node)
    arguments = []
    for operand in operands:
        arguments.append(evaluate_expression(operand, planes))
    with np.errstate(all="ignore"):
        result = np.asarray(getattr(np, function_name)(*arguments))
    if function_name == "power":  # Both NaN ** 0 and 1 ** NaN are 1.
        result[np.isnan(arguments[0]) | np.isnan(arguments[1])] = np.nan
    if function_name in SINGULAR_FUNCTIONS:  # A later operation, such as `clip`, could make an infinity finite.
        result[np.isinf(result)] = np.nan
    return result


def _get_band_name(node: ast.expr) -> str | None:
    match node:
        case ast.Name(name) | ast.Constant(str(name)):
            return name
    return None


def _split_operation(node: ast.expr) -> tuple[str, list[ast.expr]]:
    """Return the name of the NumPy function that computes `node`, and its operands."""
    match node:
        case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
            return OPERATORS[type(operator)], [left, right]
        case ast.UnaryOp(unary_operator, operand) if type(unary_operator) in OPERATORS:
            return OPERATORS[type(unary_operator)], [operand]
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS and len(arguments) == FUNCTIONS[name][1]:
            return FUNCTIONS[name][0], arguments
    raise ValueError(f"a formula of {SYNTAX}")
