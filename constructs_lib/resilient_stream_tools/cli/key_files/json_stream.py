"""An incremental JSON parser, because a parsed document takes up to 50 times the memory of its text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TextIO

_WHITESPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal)


class KeyFileError(ValueError):
    """The message starts with the location in the file."""


class JsonStream:
    """Iterates over the arrays and objects in `file`. `max_value_length` limits each value that is parsed whole."""

    def __init__(self, file: TextIO, max_value_length: int, first_line_number: int = 1) -> None:
        self.line_number = first_line_number
        self.offset = 0
        self._file = file
        self._max_value_length = max_value_length
        self._buffer = ""
        self._index = 0
        self._is_file_exhausted = False

    def peek_character(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while True:
            self._fill_buffer()
            whitespace = _WHITESPACE.match(self._buffer, self._index)
            if not whitespace or whitespace.end() == self._index:
                return self._buffer[self._index : self._index + 1]
            self._advance_to(whitespace.end())

    def read_value(self) -> Any:
        self.peek_character()
        try:
            value, end_index = _DECODER.raw_decode(self._buffer, self._index)
        except json.JSONDecodeError as error:
            # An unterminated string is reported at its start, and extends to the end of the buffer.
            end_index = len(self._buffer) if error.msg.startswith("Unterminated") else error.pos
            self.check_length(end_index - self._index)
            self._advance_to(error.pos)
            raise self._build_error(f"this is not JSON ({error.msg})") from None
        except RecursionError:
            raise self._build_error("this is nested too deeply to be a key") from None
        except ArithmeticError:
            raise self._build_error("a number's exponent is out of range") from None
        self.check_length(end_index - self._index)
        self._advance_to(end_index)
        return value

    def iter_elements(self) -> Iterator[Any]:
        """Yield the elements of the array that is next."""
        for _ in self._iter_members("[", "]"):
            yield self.read_value()

    def iter_names(self) -> Iterator[str]:
        """Yield the member names of the object that is next. The caller must consume each member's value."""
        for _ in self._iter_members("{", "}"):
            if self.peek_character() != '"':
                raise self._build_error("this is not JSON (expected a name in double quotes)")
            name = self.read_value()
            self._consume_character(":")
            yield name

    def require_end(self) -> None:
        if self.peek_character():
            raise self._build_error("this is not JSON (text follows the end of the value)")

    def check_length(self, length: int) -> None:
        if length >= self._max_value_length:
            raise self._build_error(f"a JSON value exceeds the limit of {self._max_value_length:,} characters")

    def _iter_members(self, opening: str, closing: str) -> Iterator[None]:
        self._consume_character(opening)
        if self.peek_character() != closing:
            yield
            while self.peek_character() == ",":
                self._advance_to(self._index + 1)
                yield
        self._consume_character(closing)

    def _consume_character(self, expected: str) -> None:
        if self.peek_character() != expected:
            raise self._build_error(f"this is not JSON (expected {expected!r})")
        self._advance_to(self._index + 1)

    def _fill_buffer(self) -> None:
        if not self._is_file_exhausted and len(self._buffer) - self._index < self._max_value_length:
            block = self._file.read(self._max_value_length)
            self._is_file_exhausted = len(block) < self._max_value_length
            self._buffer, self._index = self._buffer[self._index :] + block, 0

    def _advance_to(self, index: int) -> None:
        self.line_number += self._buffer.count("\n", self._index, index)
        self.offset += index - self._index
        self._index = index

    def _build_error(self, problem: str) -> KeyFileError:
        return KeyFileError(f"line {self.line_number}: {problem}.")
