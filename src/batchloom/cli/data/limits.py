"""What a data file may hold, and how much of it is in memory at once. docs/data-files.md states each limit."""

from batchloom.core.errors import BatchError
from batchloom.core.tree import MAX_DEPTH

ROW_CHARACTERS = 2**24
ROW_BYTES = 2**26
SENTENCE_TOKENS = 2**18
COLUMNS = 2**14
JSON_COLUMNS = 100  # In a JSON file with a list for each column, which is opened once for each.
NESTING = MAX_DEPTH

# Each pair is an allowance for any file, and so much more for each byte that the file has on disk.
GZIP_BYTES = (2**28, 100)
COLUMNAR_BYTES = (2**34, 1000)
COLUMNAR_ROWS = (2**24, 1000)
DECODER_MEMORY = 2**31

BLOCK_ROWS = 2**13
BLOCK_CELLS = 2**20
BLOCK_CHARACTERS = 2**22
BLOCK_BYTES = 2**24


def allowed(limit: tuple[int, int], file_size: int) -> int:
    return limit[0] + limit[1] * file_size


def row_too_long(where: str, fix: str = "Split it") -> BatchError:
    return BatchError(f"{where}: a row has more than {ROW_CHARACTERS:,} characters, which is the limit. {fix}.")


def too_deep(where: str) -> BatchError:
    return BatchError(f"{where}: values are nested more than {NESTING} levels deep, which is the limit. Flatten them.")


def check_columns(number: int, where: str) -> None:
    if number > COLUMNS:
        raise BatchError(f"{where}: more than {COLUMNS:,} columns, which is the limit. Put runs of values in lists.")


def block_rows(columns: int) -> int:
    return max(min(BLOCK_ROWS, BLOCK_CELLS // max(columns, 1)), 1)
