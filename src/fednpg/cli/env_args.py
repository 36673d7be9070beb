"""Read the values of `--env-arg KEY=VALUE` as people type them: as TOML, Python, JSON or text."""

import ast
import re
import tomllib
import warnings
from contextlib import suppress

from fednpg.arguments import Arguments, merged, restored
from fednpg.errors import InputError

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_OPENINGS = tuple("[({\"'")
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"

# Text that matches one of these patterns is refused, because it was probably not meant as text.
_AMBIGUOUS = {
    r"(?s)[\[({\"'].*": "starts like a list, a table or a quotation, but is not one",
    rf"{_NUMBER}(\s*,\s*{_NUMBER})+,?": "could be one number or several; for several use brackets",
    r"[-+]?0\d+": "could be a number or text; for a number drop the leading zeros",
}


def parse_env_args(pairs: list[str] | None) -> Arguments:
    """Turn KEY=VALUE pairs into an environment's arguments. A dotted key reaches into a table."""
    layers = []
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        names = key.split(".")
        if not equals or not all(names):
            raise InputError("--env-arg takes KEY=VALUE, with no space around the sign")
        value = _parse_value(key, text)
        for name in reversed(names):
            value = {name: value}
        layers.append(restored(value, "env_args"))
    return merged(*layers)


def _parse_value(key: str, text: str) -> object:
    """Read `text` as TOML, or else as a Python literal, or else keep it as a string."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]

    enclosed = text.startswith(_OPENINGS)
    # Both languages would drop what follows a # or a line break.
    if enclosed or not re.search(r"[#\n]", text):
        with suppress(tomllib.TOMLDecodeError, RecursionError):
            return tomllib.loads(f"value = {text}")["value"]
    if enclosed or re.fullmatch(_NUMBER, text):
        with (
            suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            expression = ast.parse(text, mode="eval")
            return ast.literal_eval(_JsonWords().visit(expression))

    for pattern, why in _AMBIGUOUS.items():
        if re.fullmatch(pattern, text):
            raise InputError(f"""the value of --env-arg {key} {why}. For text, write {key}='"…"'""")
    return text


class _JsonWords(ast.NodeTransformer):
    """A rewrite that lets a Python literal hold JSON's true, false and null."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        word = node.id.lower()
        return ast.Constant(_WORDS[word]) if word in _WORDS else node
