"""Stores calls and results as JSON, so that a job makes the same call with the same values.

The sender proves each value: it decodes what it has encoded, and compares the two. A difference is either written
down as a note, which the reader applies, or is the reason to refuse the value. `exact` does this for one value, and
`parameters` for a call.
"""
