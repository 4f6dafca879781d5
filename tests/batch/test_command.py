"""`ntx batch` as a user runs it, on a small random model."""

import json
import time
from collections import Counter

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.cli.process import PATIENCE, SMALL, assert_refused, ntx, run_json, start_ntx
from tests.support.synthetic import small_chat_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_chat_model(tmp_path_factory.mktemp("batch"))


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}) + "\n"


def results_in(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def test_500_lines_killed_three_times_are_each_answered_once(model, files):
    requests, output = files
    # The bias makes each answer tell which request it belongs to.
    bodies = {f"id-{n}": {"prompt": f"Case {n}", "logit_bias": {65 + n % 26: 100}} for n in range(500)}
    requests.write_text("".join(line(name, max_tokens=4, **body) for name, body in bodies.items()))
    kept = b""
    for reached in (60, 180, 300):
        with start_ntx("batch", model, requests, output, *SMALL) as process:
            deadline = time.monotonic() + PATIENCE
            while not (output.exists() and output.read_bytes().count(b"\n") >= reached):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            process.kill()
        assert output.read_bytes().startswith(kept)
        kept = output.read_bytes().rpartition(b"\n")[0]
    before = output.read_bytes().count(b"\n")
    done = ntx("batch", model, requests, output, *SMALL, "--json")
    summary = json.loads(done.stdout)
    assert (summary["answered"], summary["failed"], summary["answered_before"]) == (500, 0, before)
    assert before < 500 and summary["tokens"] == 4 * (500 - before) and summary["streams"] > 1
    assert "500 of 500" in done.stderr and " left" in done.stderr

    results = results_in(output)
    assert output.read_bytes().startswith(kept)
    assert Counter(result["custom_id"] for result in results) == Counter(list(bodies))
    texts = {at["custom_id"]: at["response"]["body"]["choices"][0]["text"] for at in results}
    assert len(set(texts.values())) == 26
    assert all(texts[f"id-{n}"] == texts[f"id-{n % 26}"] for n in range(500))


def test_bad_lines_are_reported_and_can_be_mended(model, files):
    requests, output = files
    hello = [{"role": "user", "content": "Hello"}]
    lines = [
        line("chat", "/v1/chat/completions", messages=hello, max_tokens=6, temperature=0, stream=True),
        "{oops\n",
        line("long", prompt="x y " * 2000),
        line("embedding", "/v1/embeddings", input="x"),
        line("two", prompt="Hello", n=2, max_tokens=2),
        line("response", "/v1/responses", input="Hello", max_output_tokens=2),
    ]
    requests.write_text("".join(lines))
    done = ntx("batch", model, requests, output, *SMALL, "--exact")
    assert done.returncode == 0 and done.stdout.startswith("3 answered, 3 failed"), done.stderr
    assert "Energy" in done.stdout
    assert sorted(text[:6] for text in done.stderr.splitlines() if text.startswith("Line")) == [
        "Line 2",
        "Line 3",
        "Line 4",
    ]
    results = {result["custom_id"]: result for result in results_in(output)}
    chat = ChatCompletion.model_validate(results["chat"]["response"]["body"])
    alone = run_json(model, "-p", "Hello", "-n", 6, "--temp", 0, "--exact")
    assert chat.choices[0].message.content == alone["text"]
    assert len(Completion.model_validate(results["two"]["response"]["body"]).choices) == 2
    assert results["long"]["response"]["body"]["error"]["code"] == "context_length_exceeded"
    assert results["embedding"]["error"]["message"].startswith("Line 4")

    lines[2] = line("long", prompt="x y", max_tokens=1)
    requests.write_text("".join(lines))
    assert ntx("batch", model, requests, output, *SMALL).stdout.startswith("4 answered, 2 failed")
    assert sorted(result["custom_id"] for result in results_in(output)) == sorted(results)


def test_swapped_or_empty_files_are_refused(model, files):
    requests, output = files
    requests.write_text(content := line("a", prompt="Hello"))
    assert_refused(ntx("batch", model, requests, requests), 2, "not a result")
    assert requests.read_text() == content
    output.write_text("\n")
    assert_refused(ntx("batch", model, output, requests), 2, "holds no request")
