"""How large a piece of data may be. Each limit is far above real use, and is checked before memory runs out."""

from paredown.errors import ParedownError

ROW = 50_000_000  # characters, or bytes in Parquet
JSON_OBJECT = 250_000_000  # characters of a .json file that is one object. COCO's captions have 92 million
NESTING = 100  # levels of lists and objects
PARQUET_GROWTH = 100  # times its size that a compressed Parquet file unpacks to, on disk
PIXELS = 120_000_000


def too_long(where: str, limit: int) -> ParedownError:
    return ParedownError(
        f"{where} is longer than the limit of {limit:,} characters. Split it into rows, or give running text as .txt."
    )
