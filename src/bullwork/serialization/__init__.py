"""Stores calls and results as JSON, so that a job makes the same call with the same values.

There are two ways in. `parameters.Parameters` encodes and decodes one task's calls and results, and `codec` does the
same for values that have no annotation. Workflows also use `notes`, to put results into other jobs' data.

The sender proves each value: it decodes what it has encoded, and compares the two. A difference is either written down
as a note, which the reader applies, or is the reason to refuse the value. Start with `exact`, which does this.

For one value, `json_text` writes and reads the JSON, `compare` finds the notes, `notes` stores them and `restore`
applies them. `error_wording` explains a refusal. `objects`, `scalars` and `whole_numbers` handle particular kinds of
value, and `pydantic_types`, `model_input` and `unvalidated` handle pydantic's.

For one call, `interface` and `decorators` say which arguments a function takes, and `passing` says whether each goes by
position or by keyword. `hints` finds the annotations that can be used, and `readers` makes decoders from them.

Three modules only save time. `kept` skips the proof for common values, `simple_models` skips it for common pydantic
models, and `shortcut` skips the binding for a call that is like an earlier one.
"""
