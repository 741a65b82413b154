"""Parses a magic's line: options first, then text that is preserved exactly as typed."""

import argparse
import ast
import itertools
import os
import re
import sys
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import suppress

from osorch.client.options import OptionParser
from osorch.contracts.errors import InvalidRequest

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_OPTION = re.compile(r"--[A-Za-z]|-[A-Za-z](\s|$)|--(\s|$)")
# Not before a digit, since a sweep names repeated children `n=2 #2`.
_COMMENT = re.compile(r"#(?!\d)")
# A quote opens only where a value can start, so that the one in "o'brien.csv" is a literal.
_TOKEN = re.compile(rf"(?<!\w)[rbf]?(?:{_QUOTED})|.", re.DOTALL)
_MAX_TRAILING_LENGTH = 500
_MAX_EXPRESSION_WORDS = 50
_INPUT_OPTIONS = ("-i", "--input")
_MULTI_WORD_OPTIONS = (*_INPUT_OPTIONS, "-o", "--output", "--each", "--name")
# Word processors replace `--` with a dash.
_OPTION_LIKE = re.compile(r"(?<!\S)(?:--?|[\N{EN DASH}\N{EM DASH}])[A-Za-z][\w-]*")
_SENTENCE = re.compile(r"[A-Z][a-z]+\s+\w")
_TEXT_HINT = "If it is text, put -- before it."


def parse_line(parser: OptionParser, line: str) -> argparse.Namespace:
    """Parse a line that has only options, positional arguments and a comment."""
    return _parse_words(parser, _split_words(line))


def parse_with_text(
    parser: OptionParser,
    line: str,
    variables: Container[str] = (),
    is_description: Callable[[argparse.Namespace], bool] = lambda options: False,
) -> tuple[argparse.Namespace, str]:
    """Return the leading options and the rest of the line. A lone `--` ends the options.

    `is_description` tells from the options whether the text only describes a cell of code.
    """
    words, text = _split_leading_options(parser, line.strip())
    if re.match(r"--(\s|$)", text):
        return _parse_words(parser, words), text[2:].lstrip()
    if _COMMENT.match(text):
        return _parse_words(parser, words), ""
    if quoted := re.match(rf"({_QUOTED})(\s+(?=--?[A-Za-z]|#)|$)", text):
        trailing_words = _split_words(text[quoted.end() :])
        return _parse_words(parser, words + trailing_words), _unquote_word(quoted[1])
    previous_option = words[-1] if words else ""
    _check_text_start(text, previous_option, variables)
    trailing = _find_trailing_options(parser, text)
    options = _parse_words(parser, words + _split_words(trailing))
    text = text.removesuffix(trailing).rstrip()
    if is_description(options):
        _check_description(text, previous_option, variables)
    else:
        _warn_about_options(text, parser.actions_by_flag)
    return options, text


def _split_leading_options(parser: OptionParser, line: str) -> tuple[list[str], str]:
    """Return each option as `NAME` or `NAME=VALUE`, and the rest of the line."""
    options: list[str] = []
    words, position = _scan_words(line), 0
    while (match := _OPTION.match(line, position)) and match[0].strip() != "--":
        option, position = next(words)
        action = parser.actions_by_flag.get(option.partition("=")[0])
        if action is None:
            parser.error(f"{option} is not an option. Put -- before a task that starts with it.")
        if action.nargs != 0 and "=" not in option:
            if not _starts_value(line, position):
                parser.error(f"{option} needs a value.")
            value, position = next(words)
            option = f"{option}={value}"
        elif action.nargs != 0:
            name, _, value = option.partition("=")
            option = f"{name}={_unquote_word(value)}"
        while action.dest in ("input", "output") and option[-1] == ",":
            if not _starts_value(line, position):
                parser.error(f"{option} ends in a comma. Add a name, or remove the comma.")
            value, position = next(words)
            option += value
        options.append(option)
    return options, line[position:]


def _starts_value(line: str, position: int) -> bool:
    return position < len(line) and not _OPTION.match(line, position)


def _parse_words(parser: OptionParser, words: list[str]) -> argparse.Namespace:
    options = parser.parse_args(words)
    names = [word.partition("=")[0] for word in words]
    for name in parser.single_value_flags:
        if names.count(name) > 1:
            raise InvalidRequest(f"{name} is repeated, but takes a single value. Remove one.")
    if "--no-wait" in names and vars(options).get("timeout"):
        raise InvalidRequest("--timeout has no effect with --no-wait. Remove one of them.")
    return options


def _find_trailing_options(parser: OptionParser, text: str) -> str:
    """Return the options after the task. As text, they would drop its inputs or its agent."""
    is_about_commands = False
    for start in re.finditer(r"\s(--[a-z]|-[a-z]\s)", tail := text[-_MAX_TRAILING_LENGTH:]):
        trailing = tail[start.start() :].strip()
        try:
            options = parser.parse_args(_split_words(trailing))
        except InvalidRequest:
            is_about_commands = True  # As in "Explain what grep -i and sort -o do".
            continue
        # An input must exist, so prose that only looks like one cannot pass unnoticed.
        if vars(options).get("input"):
            return trailing
        if trailing.startswith("--") or not is_about_commands:
            raise InvalidRequest(
                f"`{trailing}` could be options or part of the task. Put options before the task, "
                "or put -- before the task to keep it all as text."
            )
    return ""


def _split_words(line: str) -> list[str]:
    """Return the words before any comment."""
    line, words = line.strip(), []
    remaining_words, position = _scan_words(line), 0
    while position < len(line) and not _COMMENT.match(line, position):
        word, position = next(remaining_words)
        words.append(word)
    return words


def _scan_words(line: str) -> Iterator[tuple[str, int]]:
    """Yield each word and the offset of the next. Spaces in quotes or brackets end no word."""
    position = len(line) - len(line.lstrip())
    while position < len(line):
        end, depth = len(line), 0
        for token in _TOKEN.finditer(line, position):
            if depth <= 0 and token[0].isspace():
                end = token.start()
                break
            depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        word = line[position:end]
        if depth > 0:
            raise InvalidRequest(f"A bracket is left open in `{word:.80}`. Close it, or quote it.")
        position = len(line) - len(line[end:].lstrip())
        yield _unquote_word(word), position


def _unquote_word(word: str) -> str:
    if not re.fullmatch(_QUOTED, word, re.DOTALL):
        return word
    return word[1:-1].replace("\\" + word[0], word[0])


def escape_questions(lines: list[str]) -> list[str]:
    """Transform the input lines, or IPython reads `%delegate Is it so?` as help on `so`."""
    if lines and lines[0].startswith("%%"):
        return lines
    transformed, quote_count = [], 0
    for line in lines:
        match = re.fullmatch(r"(\s*(?:\w+\s*=\s*)?)%(delegate|plan)\s+(\S.*\?)\s*", line)
        if match and quote_count % 2 == 0:
            line = f"{match[1]}get_ipython().run_line_magic({match[2]!r}, {match[3]!r})\n"
        else:
            quote_count += line.count('"""') + line.count("'''")
        transformed.append(line)
    return transformed


def _check_text_start(text: str, previous_option: str, variables: Container[str]) -> None:
    """Reject text that was probably meant as an option, or as part of `previous_option`'s value."""
    if not text:
        return
    name, _, value = previous_option.partition("=")
    first_word, *other_words = text.split(maxsplit=2)
    if text == "\\":
        raise InvalidRequest("The line ends in a backslash. Put all options on the first line.")
    if _OPTION_LIKE.match(text):
        raise InvalidRequest(
            f"{first_word} is not an option. Write options as `-o name` or `--seed 1`. {_TEXT_HINT}"
        )
    if name == "--each" and re.match(r"\w+=", text):
        raise InvalidRequest(f"`{first_word}` needs its own --each. {_TEXT_HINT}")
    if name == "--each" and _continues_expression(value.partition("=")[2], text):
        raise InvalidRequest(
            f"--each {value} ends at the space before `{text:.80}`. Put the whole expression in "
            f"parentheses, as in `--each dose=(doses * 100)`. {_TEXT_HINT}"
        )
    precedes_task = not other_words or re.match(r"[A-Z][a-z]|[-\"']", other_words[0])
    if name in _INPUT_OPTIONS and precedes_task and _is_input(first_word, variables):
        raise InvalidRequest(
            f"`{first_word}` is not part of -i {value}. Separate inputs by commas. {_TEXT_HINT}"
        )


def _check_description(text: str, previous_option: str, variables: Container[str]) -> None:
    """No agent reads a code cell's description, so text that may be anything else is rejected."""
    if not text:
        return
    follows_value = previous_option.partition("=")[0] in _MULTI_WORD_OPTIONS
    is_prose = _SENTENCE.match(text) if follows_value else text[0].isalpha()
    if not is_prose or _OPTION_LIKE.search(text) or _is_input(text.split()[0], variables):
        raise InvalidRequest(
            f"`{text:.80}` belongs to no option. Separate names by commas, and quote a value that "
            "has spaces. If it describes the cell, put -- before it."
        )


def _warn_about_options(text: str, option_names: Container[str]) -> None:
    for word in _OPTION_LIKE.findall(text):
        if word in option_names or word.startswith("--"):
            print(
                f"{word} is inside the task, so it is sent as text. Put options before the task, "
                "or put -- before the task to silence this warning.",
                file=sys.stderr,
            )
            return


def _is_input(word: str, variables: Container[str]) -> bool:
    return word in variables or os.path.exists(word)


def _continues_expression(expression: str, text: str) -> bool:
    word_ends = (match.end() for match in re.finditer(r"\S+", text))
    for end in itertools.islice(word_ends, _MAX_EXPRESSION_WORDS):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            ast.parse(f"({expression} {text[:end]})", mode="eval")
            return True
    return False
