"""JSON for users' values that have no annotation, such as progress. `bullwork.serialization` does the work."""

from bullwork.serialization.exact import encode as encode_faithfully
from bullwork.serialization.json_text import MAX_BYTES, MAX_DEPTH, CodecError, decode, encode

__all__ = ["MAX_BYTES", "MAX_DEPTH", "CodecError", "decode", "encode", "encode_faithfully"]
