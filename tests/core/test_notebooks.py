"""Running a task's definition again, as a notebook does."""

from contextlib import nullcontext

import pytest

from bullwork import InvalidOption


def run_cell(source, number, namespace):
    """As IPython does: one module for all cells, and a new file name for each run."""
    exec(compile(source, f"<ipython-input-{number}-abcdef>", "exec"), namespace)


async def test_a_cell_that_is_run_again_replaces_its_task(app, start_worker):
    namespace = {"__name__": "notebook", "app": app}
    run_cell("@app.task(aliases=['old'])\ndef answer(): return 1", 1, namespace)
    await start_worker(app)
    assert await (await namespace["answer"].adelay()).aget(30) == 1
    run_cell("@app.task\ndef answer(): return 2", 2, namespace)
    assert await (await namespace["answer"].adelay()).aget(30) == 2
    assert await (await app.asend("old")).aget(30) == 2


def test_another_function_still_cannot_take_the_name(app):
    namespace = {"__name__": "notebook", "app": app}
    run_cell("@app.task('answer')\ndef one(): ...", 1, namespace)
    with pytest.raises(InvalidOption, match=r"is taken by notebook\.one"):
        run_cell("@app.task('answer')\ndef other(): ...", 2, namespace)


def test_a_cell_that_is_run_again_replaces_its_middleware(app):
    namespace = {"__name__": "notebook", "app": app, "nullcontext": nullcontext, "calls": []}
    cell = "@app.enqueue_middleware\ndef _(jobs): return nullcontext(calls.append({}))\n"
    run_cell(cell.format(1), 1, namespace)
    run_cell(cell.format(2) + cell.format(3), 2, namespace)
    app.send("mail")
    assert namespace["calls"] == [2, 3]
