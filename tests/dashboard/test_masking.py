"""Secrets stay on the server."""

import json
import threading

import pytest

from bullwork import chain, current
from bullwork.dashboard.masking import MASK, Masker

SECRET = "correct-horse"


@pytest.mark.parametrize(
    "name",
    ["password", "newPassword", "DB_PASSWD", "api-key", "apiKey", "X-Api-Key", "Authorization", "client_secret",
     "access_token", "refreshTokens", "privateKey", "cookies", "pin", "card_number", "auth", "IBAN", "iban_type",
     "dbpassword", "secret_id", "secretary_password", "passwords_by_name", "password_reset_url", "device_tokens",
     "X-Hub-Signature-256", "Proxy-Authorization", "Set-Cookie", "pin_code", "token_value", "secretarn"],
)  # fmt: skip
def test_names_that_are_masked(name):
    data = {"rows": [{name: {"inner": SECRET}}], "copy": f"see {SECRET}"}
    assert Masker([" iban "]).for_data(data).value(data, 1000) == {"rows": [{name: MASK}], "copy": f"see {MASK}"}


@pytest.mark.parametrize(
    "name",
    ["author", "key", "max_tokens", "tokenizer", "shipping", "passenger", "spinner", "token_count", "secretary",
     "tokenType", "secret_name", "password_changed_at", "token_expires_in", "auth_method", "pass_rate", "signature",
     "boarding_pass", "cookie_consent", "token_ttl_seconds", "traceparent"],
)  # fmt: skip
def test_names_that_are_not(name):
    assert Masker().for_data().value({name: "plain"}, 1000) == {name: "plain"}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgres://ada:p@ss/word@db.test/x", f"postgres://ada:{MASK}@db.test/x"),
        ("redis://:hunter2@cache", f"redis://:{MASK}@cache"),
        ("https://a.test/?id=1&access_token=abc&b=2", f"https://a.test/?id=1&access_token={MASK}&b=2"),
        ("sent Bearer abc123def456", f"sent Bearer {MASK}"),
        ('{"user": "ada", "password": "two words"}', f'{{"user": "ada", "password": {MASK}}}'),
        ("key " + "sk_live_" + "a1" * 10, f"key {MASK}"),
        ("-----BEGIN PRIVATE KEY-----\nabc\n-----END PRIVATE KEY----- end", f"{MASK} end"),
        ("Authorization: Token abc123 sent", f"Authorization: {MASK} sent"),
        ("authorization: bearer abc123", f"authorization: {MASK}"),
        ("Cookie: theme=dark; sid=abc\nHost: a", f"Cookie: {MASK}\nHost: a"),
        ("login(password=b'two words')", f"login(password={MASK})"),
        (r'"{\"password\": \"two words\", \"n\": 1}"', rf'"{{\"password\": {MASK}, \"n\": 1}}"'),
        ("user[password]=abc&b=2", f"user[password]={MASK}&b=2"),
        ("{ password => 'abc' }", f"{{ password => {MASK} }}"),
        ("{'api_key': ['abc', 'def'], 'n': 1}", f"{{'api_key': {MASK}, 'n': 1}}"),
        ("{'credentials': {'id': 'abc', 'key': 'def'}} sent", f"{{'credentials': {MASK}}} sent"),
        ("dump --password abc --all", f"dump --password {MASK} --all"),
        ("Command '['dump', '--password', 'abc']' failed", f"Command '['dump', '--password', {MASK}]' failed"),
        ("Invalid token: swordfish at 12:00", f"Invalid token: {MASK} at 12:00"),
        ("password: not-so-plain", f"password: {MASK}"),
        ("token=expired", f"token={MASK}"),
        ('{"password": "wrong"}', f'{{"password": {MASK}}}'),
        ("passphrase: the quick brown fox\nuser: ada", f"passphrase: {MASK}\nuser: ada"),
        ("Bad token: unknown key a8f3k2m9x1, password=abc", f"Bad token: unknown key {MASK}, password={MASK}"),
        ("InvalidTokenError: 'swordfish' is unknown", f"InvalidTokenError: {MASK} is unknown"),
        ("Invalid token: expired at 12:00", None),
        ("Invalid token: Expired at 2030-01-31T12:00:00Z.", None),
        ("password: must have 12 characters", None),
        ("NoCredentials: Unable to locate credentials", None),
        ("token_count=1500, secretary: Ada", None),
        ("dump --no-password --all", None),
        ("the password was wrong", None),
        ("InvalidTokenError: expired", None),
        ("Basic Authentication failed", None),
        ("https://a.test:8443/users/ada@example.com", None),
        ("https://a.test/b at 12:30", None),
    ],
)
def test_secrets_in_text(text, shown):
    assert Masker().for_data().text(text, 1000) == (shown or text)


def test_a_name_that_stands_beside_its_value():
    def data(secret):
        return {
            "env": [{"name": "DB_PASSWORD", "value": secret}, {"name": "HOME", "value": "/root"}],
            "headers": [["X-Api-Key", secret], ["Accept", "*/*"]],
            "argv": ["dump", "--password", secret, f"--token={secret}", "--all"],
            "columns": ["user", "password", "email"],
        }

    assert Masker().for_data().value(data(SECRET), 1000) == data(MASK)


def test_a_cut_never_shows_part_of_a_secret():
    secret = "S3" * 400
    mask = Masker().for_data({"token": secret})
    for before in range(0, 1200, 37):
        for repeats in (1, 2, 5):
            assert "S3" not in mask.text("." * before + secret * repeats + "." * 2000, 100)


def test_a_secret_beside_a_huge_argument_is_found():
    data = {"rows": [{"n": n} for n in range(100_000)], "options": {"db": {"password": "it's\n" + SECRET}}}
    mask = Masker().for_data(data)
    assert SECRET not in mask.text(repr([data["options"]["db"]["password"]]), 200)


@pytest.mark.parametrize("url", ["memory"], indirect=True)
async def test_a_secret_in_the_result_is_masked_in_the_log(app, drain, api):
    @app.task
    async def issue() -> dict[str, str]:
        current().log(f"issued {SECRET}")
        current().progress(f"made {SECRET}")
        return {"access_token": SECRET}

    job = await issue.adelay()
    await drain()
    replies = [await api.get("job", id=job.id), await api.get("jobs", queue="default", state="success")]
    assert replies[0]["logs"] == [f"issued {MASK}"]
    assert SECRET not in json.dumps(replies)


@pytest.mark.parametrize("url", ["memory"], indirect=True)
async def test_masking_never_holds_up_the_event_loop(tasks, drain, api, monkeypatch):
    job, threads, for_data = await tasks.fail.adelay("no"), set(), Masker.for_data
    await drain()
    monkeypatch.setattr(Masker, "for_data", lambda *args: threads.add(threading.current_thread()) or for_data(*args))
    await api.get("job", id=job.id)
    await api.get("jobs", queue="default", state="failure")
    await api.get("dead", queue="default")
    assert threads and threading.current_thread() not in threads


def test_the_token_of_a_header_is_masked_by_itself():
    mask = Masker().for_data({"headers": {"Authorization": f"Bearer {SECRET}"}})
    assert mask.text(f"{SECRET} has expired", 200) == f"{MASK} has expired"


def test_bytes_that_are_not_json():
    assert Masker().for_data().value(b'\xff{"token": "abc', 200) == f'\\xff{{"token": {MASK}'


@pytest.mark.parametrize("url", ["sqlite", "redis"], indirect=True)
async def test_no_reply_holds_a_secret_argument(app, tasks, drain, api):
    failed = await tasks.login.using(retries=1).adelay("ada", SECRET)
    done = await tasks.login.adelay("ada", SECRET, works=True)
    flow = await chain(tasks.login.s("ada", SECRET), tasks.add.si(1, 2)).adelay()
    await drain()
    waiting = await tasks.login.adelay("ada", SECRET)
    app.schedule("nightly", tasks.login.s("ada", SECRET), every=3600)
    await app.asave_schedule("saved", tasks.login.s("ada", SECRET), every=3600)
    steps = (await api.get("workflow", id=flow.id))["steps"]
    replies = [
        *[await api.get("job", id=id) for id in (failed.id, done.id, waiting.id, *(step["id"] for step in steps))],
        *[await api.get("jobs", queue="default", state=state) for state in ("pending", "success", "failure")],
        *[await api.get(path) for path in ("meta", "workflows", "schedules", "stats")],
        await api.get("dead", queue="default"),
        await api.get("workflow", id=flow.id),
    ]
    assert SECRET not in json.dumps(replies)
    assert replies[0]["data"] == {"user": "ada", "password": MASK}
    assert replies[0]["error"]["message"] == f"ada cannot use {MASK}"
    assert replies[0]["logs"][0] == f"trying {MASK}"
    assert replies[1]["value"] == {"used": MASK}
