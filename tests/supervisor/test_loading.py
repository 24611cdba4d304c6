import sys

import pytest

from bullwork import BullworkError
from bullwork.loading import load_app

APP = "from bullwork import App\n{name} = App('memory://'{more})\n@{name}.task\ndef job(): pass\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    files = {
        "shoptasks.py": APP.format(name="app", more="") + "number = 1\n",
        "shoppkg/__init__.py": "",
        "shoppkg/tasks.py": APP.format(name="queue", more=""),
        "shopsrc/shopinner.py": APP.format(name="app", more=""),
        "shopsrc/json.py": APP.format(name="app", more=""),
        "shoptwo.py": APP.format(name="one", more="") + APP.format(name="two", more=""),
        "shopnone.py": "",
        "shopraises.py": "x = 1\n1 / 0\n",
        "shopsyntax.py": "def broken(:\n",
        "shopneeds.py": "import shop_missing_library\n",
        "shopexits.py": "import sys\nsys.exit('no settings')\n",
        "shopincludes.py": APP.format(name="app", more=", include=['shopraises']"),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("shop")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("target", "task"),
    [
        *((form, "shoptasks.job") for form in ("shoptasks:app", "shoptasks", " shoptasks : app ", "shoptasks.app")),
        *((form, "shoptasks.job") for form in ("shoptasks.py", "./shoptasks.py:app")),
        *((form, "shoppkg.tasks.job") for form in ("shoppkg.tasks", "shoppkg/tasks.py", "shoppkg/tasks:queue")),
        ("shopsrc/shopinner.py", "shopinner.job"),
        ("shoptwo:two", "shoptwo.job"),
    ],
)
def test_every_spelling_gives_the_same_task_names(target, task):
    assert list(load_app(target).tasks) == [task]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("shoptask:app", ["no module 'shoptask'", "Did you mean 'shoptasks'?"]),
        ("shoppkg.task", ["Did you mean 'shoppkg.tasks'?"]),
        ("shoptask.py", ["no file", "Did you mean 'shoptasks.py'?"]),
        ("shoptasks:ap", ["no attribute 'ap'", "Did you mean 'shoptasks:app'?"]),
        ("shoptasks:number", ["type int, not a bullwork App", "'shoptasks:app'"]),
        ("shoptwo", ["'shoptwo:one' or 'shoptwo:two'"]),
        ("shopnone", ["has no bullwork App"]),
        ("shopsrc/json.py", ["name of another module"]),
        ("", ["names no module"]),
        (".shoptasks", ["names no module"]),
        ("redis://:secret@host", ["not a URL"]),
        ("shopraises", ['shopraises.py", line 2', "1 / 0", "ZeroDivisionError"]),
        ("shopsyntax.py", ['shopsyntax.py", line 1', "SyntaxError"]),
        ("shopneeds", ['shopneeds.py", line 1', "No module named 'shop_missing_library'"]),
        ("shopexits", ["SystemExit: no settings"]),
        ("shopincludes", ["include=", 'shopraises.py", line 2']),
    ],
)
def test_a_mistake_is_named_without_our_traceback(target, expected):
    with pytest.raises(BullworkError) as raised:
        load_app(target)
    message = str(raised.value)
    assert [part for part in expected if part not in message] == []
    assert [part for part in ("loading.py", "importlib", "secret") if part in message] == []
