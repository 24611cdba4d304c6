"""JSON for values that have no annotation, such as progress.

`encode` only checks the limits. `encode_faithfully` also refuses a value that would not come back the same.
"""

from bullwork.serialization.exact import encode as encode_faithfully
from bullwork.serialization.json_text import MAX_BYTES, MAX_DEPTH, CodecError, decode, encode

__all__ = ["MAX_BYTES", "MAX_DEPTH", "CodecError", "decode", "encode", "encode_faithfully"]
