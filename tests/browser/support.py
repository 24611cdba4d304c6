"""What a person does on a page."""

import pytest


def on_setups(*names):
    """Runs a test on each of these set-ups of tests/conftest.py, in place of SQLite."""

    def mark(test):
        return pytest.mark.usefixtures("setup")(pytest.mark.parametrize("setup", names, indirect=True)(test))

    return mark


def press(scope, name):
    scope.get_by_role("button", name=name).click()


def answer(page, name):
    page.get_by_role("dialog").get_by_role("button", name=name, exact=True).click()


def row(page, text):
    return page.locator("tbody tr").filter(has_text=text)
