"""Input as people save it, and output as a kill or a power cut leaves it."""

import json

import pytest

from ntx.errors import NtxError, UsageError
from ntx.serve.batch.lines import BadLine, read_lines
from ntx.serve.batch.progress import Tally
from ntx.serve.batch.results import Results

DIGESTS = {"a": "1", "b": "2", "c": "3"}


def request(custom_id, **changes):
    line = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": {"prompt": "é\u2028"}}
    return json.dumps(line | changes, ensure_ascii=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.jsonl"


def stored(path):
    return [json.loads(line)["custom_id"] for line in path.read_bytes().splitlines()]


def write(path, *custom_ids, status=200):
    with Results(path, DIGESTS) as results:
        for custom_id in custom_ids:
            results.add_response(custom_id, status, {"text": "é"})
        return results.answered


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_input_reads_alike_however_it_was_saved(path, encoding):
    path.write_bytes(f"{request('a')}\r\n\r\n  {request('b', method='post')}".encode(encoding))
    lines = read_lines(path)
    assert [(at.number, at.custom_id, json.loads(at.body)) for at in lines] == [
        (1, "a", {"prompt": "é\u2028"}),
        (3, "b", {"prompt": "é\u2028"}),
    ]


@pytest.mark.parametrize(
    ("line", "custom_id", "words"),
    [
        (b'{"custom_id": "b", ', None, "not valid JSON"),
        (b"[" * 10_000, None, "not valid JSON"),
        (b'{"custom_id": "\xe9"}', None, "not UTF-8"),
        (b"[]", None, "needs a custom_id"),
        (request(7).encode(), None, "needs a custom_id"),
        (request("a").encode(), None, "Line 1 has the same custom_id"),
        (request("b", url="/v1/embeddings").encode(), "b", "/v1/chat/completions"),
        (request("b", url=[]).encode(), "b", "url"),
        (request("b", method="GET").encode(), "b", "POST"),
        (request("b", body="Hello").encode(), "b", "must be an object"),
        (b"x" * (9 << 20), None, "over 8.0 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named_and_spoils_no_other(path, line, custom_id, words):
    path.write_bytes(b"\n".join([request("a").encode(), line, request("c").encode()]))
    first, bad, last = read_lines(path)
    assert (first.custom_id, last.custom_id, type(bad), bad.number, bad.custom_id) == (
        "a",
        "c",
        BadLine,
        2,
        custom_id,
    )
    assert words in bad.message


def test_wherever_a_write_is_cut_each_result_ends_up_there_once(path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    write(path, "a", "b")
    whole = path.read_bytes()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        answered = write(path)
        assert len(answered) == whole[: length + 1].count(b"\n")
        write(path, *sorted(set(DIGESTS) - answered))
        assert stored(path) == ["a", "b", "c"]


def test_zeros_from_a_power_cut_and_an_editors_marks_are_dropped(path):
    write(path, "a", "b")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n") + bytes(4096))
    assert write(path, "c") == {"a", "b"}
    assert stored(path) == ["a", "b", "c"]


def test_failures_are_tried_again_and_results_of_other_lines_stay(path):
    write(path, "a", "b", status=400)
    with Results(path, {"a": "mended"}) as results:
        assert not results.answered
    assert stored(path) == ["b"]


@pytest.mark.parametrize("content", [request("a").encode(), b"notes", bytes(100), "a".encode("utf-16")])
def test_a_file_of_another_kind_is_left_alone(path, content):
    path.write_bytes(content)
    with pytest.raises(UsageError, match="not a result"):
        write(path)
    assert path.read_bytes() == content


def test_an_answer_to_another_request_is_not_taken_for_this_ones(path):
    write(path, "a")
    with pytest.raises(UsageError, match="another model or another request"):
        Results(path, {"a": "changed"})


def test_two_runs_cannot_share_a_file(path):
    write(path, "a", status=400)  # so that the first replaces it
    with Results(path, DIGESTS), pytest.raises(NtxError, match="Another `ntx batch`"):
        write(path)


def test_time_left_is_known_before_an_answer_ends_and_then_follows_the_answers():
    tally = Tally(1000, expected_tokens=100, tokens=10_000, seconds=100)
    assert tally.describe() == "0 of 1000, 100.0 tokens/s, 0:15:00 left"
    tally.answered, tally.answered_tokens = 500, 10_000
    assert tally.seconds_left() == pytest.approx(100, rel=0.15)
