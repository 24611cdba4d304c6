import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tests.support.processes import run_cli
from tests.support.servers import RedisServer

LINES = '{"x": 1, "y": 2}\n{"x": 3}\n'


def pending(shop, queue="default"):
    return [job.data for job in shop.app.queue(queue).jobs("pending")]


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
def test_one_job_by_app_or_by_url(cli, shop, store, namespace):
    first = cli("send", "shop:app", "shop.add", '{"x": 2, "y": 3}')
    second = cli("send", "--url", store, "--namespace", namespace, "email:welcome", '{"to": "é"}', "--json")
    assert shop.app.job(first.out).info().data == {"x": 2, "y": 3}
    info = shop.app.job(**second.json).info()
    assert (info.task, info.data) == ("email:welcome", {"to": "é"})


def test_whole_numbers_may_be_written_as_spreadsheets_write_them(cli, shop):
    assert cli("send", "shop:app", "shop.add", '{"x": 1.0}').code == 0
    assert cli("send", "shop:app", "shop.add", input='{"x": 2.0, "y": 3e2}\n').code == 0
    assert json.dumps(pending(shop)) == '[{"x": 1}, {"x": 2, "y": 300}]'
    refused = cli("send", "shop:app", "shop.add", '{"x": 1.5}')
    assert (refused.code, "Expected `int`, got `float`" in refused.err) == (2, True)


def test_without_data_or_input_it_is_one_job_without_arguments(cli, shop):
    assert cli("send", "shop:app", "shop.echo").code == 0
    assert pending(shop) == [{}]


def test_empty_input_is_an_error_unless_input_was_asked_for(cli, shop):
    refused = cli("send", "shop:app", "shop.echo", input="\n")
    assert (refused.code, "give '{}'" in refused.err) == (2, True)
    assert cli("send", "shop:app", "shop.echo", "-", input="\n").code == 0
    assert pending(shop) == []


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        LINES.rstrip(),
        "\ufeff" + LINES,
        LINES.replace("\n", "\r\n"),
        LINES.replace("\n", "\r"),
        "\n  \n" + LINES.replace("\n", " \t\n\n"),
        LINES.replace("{", "\ufeff{"),
        '{\r\n  "x": 1,\r\n  "y": 2\r\n}\r\n{\n  "x": 3\n}\n',
    ],
)
def test_lines_as_people_save_them(cli, shop, text):
    result = cli("send", "shop:app", "shop.add", input=text)
    assert result.err == "Sent 2 jobs to the queue default.\n"
    assert [shop.app.job(id).info().data for id in result.out.split()] == [{"x": 1, "y": 2}, {"x": 3}]


def test_a_line_separator_inside_a_string_does_not_end_the_line(cli, shop):
    cli("send", "shop:app", "shop.echo", input='{"a": "b\u2028c\x85"}\n[1]\n')
    assert pending(shop) == [{"a": "b\u2028c\x85"}, [1]]


BAD_LINES = {
    "cut": (b'{"x": 1', "not valid JSON"),
    "nan": (b'{"x": NaN}', "JSON has no NaN"),
    "overflow": (b'{"x": 1e999}', "out of range"),
    "quotes": (b"{'x': 1}", "double quotes"),
    "comma": (b'{"x": 1},', "last comma"),
    "array": (b'[{"x": 1}]', "own line"),
    "number": (b"7", "must be an object"),
    "type": (b'{"x": "one"}', "Expected `int`, got `str`"),
    "missing": (b'{"y": 1}', "missing required field `x`"),
    "misspelt": (b'{"x": 1, "yy": 2}', "Did you mean 'y'?"),
    "latin-1": (b'{"x": "\xe9"}', "not UTF-8"),
    "deep": (b'{"x":' + b"[" * 101 + b"]" * 101 + b"}", "limit is 100 levels"),
    "very deep": (b'{"x":' + b"[" * 200_000, "limit is 100 levels"),
    "big": (lambda: b'{"x": "' + b"a" * 2**24 + b'"}', "limit is 16 MiB"),
    "endless": (lambda: b"a" * 2**26 + b"aa", "limit is 16 MiB"),
}


@pytest.mark.parametrize(("line", "cause"), BAD_LINES.values(), ids=BAD_LINES)
def test_a_bad_line_is_named_and_nothing_is_enqueued(cli, shop, line, cause):
    line = line() if callable(line) else line
    result = cli("send", "shop:app", "shop.add", input=b'{"x": 1}\n' * 1001 + b"\n" + line + b'\n{"x": 1}\n')
    assert (result.code, result.out) == (2, "")
    assert "Nothing was enqueued: see line 1003." in result.err
    assert cause in result.err
    assert len(result.err) < 400
    assert pending(shop) == []


def test_utf16_is_named(cli, shop):
    assert "not UTF-8" in cli("send", "shop:app", "shop.add", input=LINES.encode("utf-16")).err


def test_call_options_reach_the_job(cli, shop):
    flags = ["-q", "bulk", "--countdown", "1.5 H", "--expires", "2100-01-01T00:00z", "--priority", 3, "--id", "sum-1"]
    assert (
        cli("send", "shop:app", "shop.add", '{"x": 1}', *flags, "--fair-key", "a", "--order-key", "b").out == "sum-1\n"
    )
    info = shop.app.job("sum-1").info()
    assert (info.fair_key, info.order_key) == ("a", "b")
    assert (info.queue, info.priority, info.expires_at) == ("bulk", 3, datetime(2100, 1, 1, tzinfo=UTC))
    assert abs(info.eta - info.enqueued_at - timedelta(minutes=90)) < timedelta(seconds=5)
    assert cli("send", "shop:app", "shop.add", "--numbered", input=LINES).out == "1\n2\n"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["shop.ad"], "Did you mean 'shop.add'?"),
        (["add"], "Did you mean 'shop.add'?"),
        (["shop.add", "-q", "email"], "Did you mean 'emails'?"),
        (["shop.add", "-q", "dead_letter"], "reserved"),
        (["shop.add", "--id", "7"], "reserved"),
        (["shop.add", "--id", "same"], "for one job"),
        (["shop.add", "--dedupe-key", "same"], "for one job"),
        (["shop.add", "--eta", "2100-01-01 10:00"], "no time zone"),
        (["shop.add", "--eta", "2100-01-01T10:00Z", "--countdown", "1"], "not both"),
        (["shop.add", "--countdown", "nan"], "not a duration"),
        (["shop.add", "--priority", "0"], "1 is the most urgent"),
        (["shop.add", "--prority", "1"], "--priority"),
        (['{"x": 1}'], "name before its data"),
    ],
)
def test_mistakes_send_nothing(cli, shop, args, cause):
    result = cli("send", "shop:app", *args, input=LINES)
    assert result.code == 2
    assert cause in result.err
    assert not any(sum(queue.counts().values()) for queue in shop.app.queues())


def test_force_sends_what_looks_misspelt(cli, shop):
    assert cli("send", "shop:app", "shop.ad", "[1]", "-q", "email", "--force", "--raw").code == 0
    assert pending(shop, "email") == [[1]]


def test_without_an_app_the_workers_tasks_are_suggested(cli, worker, namespace):
    result = cli("send", "shop.ad", "{}", "--namespace", namespace)
    assert (result.code, "Did you mean 'shop.add'?" in result.err) == (0, True)


def test_wait_prints_results_in_order(cli, worker):
    assert cli("send", "shop:app", "shop.add", "--wait", input=LINES).out == "3\n3\n"
    assert cli("send", "shop:app", "shop.charge", '{"amount": "1.10"}', "--wait", "--json").json["value"] == "1.10"


def test_wait_reports_a_failure(cli, worker):
    result = cli("send", "shop:app", "shop.mail", '{"to": "ann"}', "--wait")
    assert (result.code, result.out) == (1, "")
    assert "ValueError: no mailbox ann" in result.err


def test_a_timeout_leaves_the_job_enqueued(cli, shop):
    result = cli("send", "shop:app", "shop.add", '{"x": 1}', "--timeout", "50ms")
    assert (result.code, "Is a worker running" in result.err) == (4, True)
    assert pending(shop) == [{"x": 1}]


def test_a_number_keeps_all_its_digits(cli, shop, drain):
    sent = cli("send", "shop:app", "shop.charge", input='{"amount": 12345678901234567.89}')
    drain()
    assert shop.app.job(sent.out).get(0) == Decimal("12345678901234567.89")


def test_an_outage_part_way_says_how_many_were_stored(cli):
    with RedisServer("--maxmemory", "4mb", "--maxmemory-policy", "noeviction") as server:
        lines = "".join(json.dumps({"n": n, "text": "a" * 1000}) + "\n" for n in range(6000))
        result = cli("send", "--url", server.url, "fill", input=lines)
        stored = server.command("LLEN", "bull:default:wait")
    assert result.code == 3
    assert 0 < stored == len(result.out.split()) < 6000
    assert f"Stored {stored:,} of 6,000 jobs: all before line {stored + 1}." in result.err


def test_a_reader_that_leaves_loses_no_job(shop):
    command = [sys.executable, "-m", "bullwork", "send", "shop:app", "shop.add"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        process.stdin.write(b'{"x": 1}\n' * 2500)
        process.stdin.close()
        assert process.stderr.read() == b"Sent 2,500 jobs to the queue default.\n"
    assert shop.app.queue().counts()["pending"] == 2500


def test_json_is_utf8_in_any_locale(shop):
    id = shop.echo.delay("é✓").id
    assert (
        json.loads(run_cli("show", "shop:app", id, "--json", env={"PYTHONIOENCODING": "ascii"}).stdout)["data"] == "é✓"
    )
