"""Packing records into rows of one length, so that little of a batch is padding.

Three files hold a split. `tokens` has the records end to end. `pieces` has (start, length, first
target) for each record, or each part of a long one, in the order of the rows. `rows` has the number
of each row's first piece. A piece of length n is n inputs, each with the next token as its target.
"""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

IGNORED = -100  # the target of padding, and of a prompt's tokens
OPEN_ROWS = 64  # rows that wait for a record to fit them; more pack tighter, and slower


class Piece(NamedTuple):
    start: int  # where its tokens begin in the file
    length: int
    first_target: int


class RowWriter:
    """Packs as records stream past, in constant memory."""

    def __init__(self, folder: Path, seq_len: int) -> None:
        folder.mkdir()
        self.seq_len = seq_len
        self.files = {name: (folder / name).open("wb") for name in ("tokens", "pieces", "rows")}
        self.open_rows: list[list[Piece]] = []
        self.room: list[int] = []
        self.tokens_written = self.pieces_written = 0

    def add(self, tokens: list[int], prompt_length: int = 0) -> None:
        """Add a record. A long one is split so that each token is still a target exactly once."""
        self.files["tokens"].write(np.array(tokens, "<i4").tobytes())
        for start in range(0, len(tokens) - 1, self.seq_len):
            length = min(self.seq_len, len(tokens) - 1 - start)
            first_target = max(0, prompt_length - 1 - start)
            self._place(Piece(self.tokens_written + start, length, first_target))
        self.tokens_written += len(tokens)

    def _place(self, piece: Piece) -> None:
        row = next((row for row, room in enumerate(self.room) if room >= piece.length), None)
        if row is None:
            if len(self.room) == OPEN_ROWS:
                self._write_row(self.room.index(min(self.room)))
            row = len(self.room)
            self.open_rows.append([])
            self.room.append(self.seq_len)
        self.open_rows[row].append(piece)
        self.room[row] -= piece.length
        if self.room[row] == 0:
            self._write_row(row)

    def _write_row(self, row: int) -> None:
        del self.room[row]
        self.files["rows"].write(struct.pack("<q", self.pieces_written))
        for piece in self.open_rows.pop(row):
            self.files["pieces"].write(struct.pack("<3q", *piece))
            self.pieces_written += 1

    def close(self) -> None:
        while self.open_rows:
            self._write_row(0)
        self.files["rows"].write(struct.pack("<q", self.pieces_written))
        for file in self.files.values():
            file.close()


class Rows:
    """Reads rows from mapped files: a node's ranks share one copy, and only what they touch."""

    def __init__(self, folder: Path, seq_len: int) -> None:
        self.seq_len = seq_len
        self.tokens = np.memmap(folder / "tokens", "<i4", "r")
        self.pieces = np.memmap(folder / "pieces", "<i8", "r").reshape(-1, 3)
        self.starts = np.memmap(folder / "rows", "<i8", "r")

    def __len__(self) -> int:
        return len(self.starts) - 1

    def _pieces(self, row: int) -> list[list[int]]:
        return self.pieces[self.starts[row] : self.starts[row + 1]].tolist()

    def count_targets(self, rows: np.ndarray) -> int:
        return sum(length - first for row in rows for _, length, first in self._pieces(row))

    def read(self, rows: np.ndarray) -> dict[str, torch.Tensor]:
        """Positions start again at 0 with each piece. Padding is told by its target, not by a pad
        token: many tokenizers have none, and borrowing EOS for one would hide every real EOS."""
        inputs = np.zeros((len(rows), self.seq_len), np.int64)
        positions = np.zeros_like(inputs)
        targets = np.full_like(inputs, IGNORED)
        for n, row in enumerate(rows):
            at = 0
            for start, length, first in self._pieces(row):
                tokens = self.tokens[start : start + length + 1]
                inputs[n, at : at + length] = tokens[:-1]
                targets[n, at + first : at + length] = tokens[first + 1 :]
                positions[n, at : at + length] = np.arange(length)
                at += length
        arrays = {"inputs": inputs, "targets": targets, "positions": positions}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
