"""The openai package against a real `ntx serve` process with a real model."""

import math
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ntx.plan.config import Config, write_config
from ntx.plan.options import RuntimeOptions
from ntx.plan.settings import ServerSettings
from tests.cli.process import PATIENCE, SMALL
from tests.serve.process import KEY, serving

# The client marks /v1/completions as deprecated, with this one word.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def client(smol_gguf):
    flags = ["--port", "0", "--model-name", "owner/smol", "--exact"]
    with serving(smol_gguf("q8_0"), *SMALL, *flags) as (_, client):
        yield client


def chat(client, messages=FRANCE, **fields):
    defaults = {"temperature": 0, "max_completion_tokens": 12}
    return client.chat.completions.create(model="owner/smol", messages=messages, **defaults | fields)


def complete(client, prompt, **fields):
    return client.completions.create(model="owner/smol", prompt=prompt, **{"temperature": 0} | fields)


def test_models(client):
    assert [model.id for model in client.models.list()] == ["owner/smol"]
    assert client.models.retrieve("owner/smol").max_model_len == 512


def test_chat_streamed_and_not(client):
    whole = chat(client)
    assert "Paris" in whole.choices[0].message.content
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens

    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    )
    assert len(chunks) > 5
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_the_clients_own_stream_accumulator(client):
    fields = {"temperature": 0, "max_tokens": 20, "stop": " is", "n": 2, "logprobs": True}
    with client.chat.completions.stream(model="owner/smol", messages=FRANCE, **fields) as stream:
        choices = stream.get_final_completion().choices
    assert [choice.message.content for choice in choices] == ["The capital of France"] * 2
    assert [entry.token for entry in choices[1].logprobs.content] == [
        "The",
        " capital",
        " of",
        " France",
        " is",
    ]


def test_completions_streamed_and_not(client, prompts):
    whole = complete(client, "1, 2, 3, 4,")
    assert whole.choices[0].text.startswith(" 5, 6, 7,")
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 16)
    # The client's type for these chunks has no room for the null finish_reason of an unfinished one.
    lenient = openai.OpenAI(base_url=client.base_url, api_key=KEY)
    chunks = complete(lenient, prompts.tokenizer.encode("1, 2, 3, 4,"), stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text


def test_several_prompts_and_answers_keep_their_order(client):
    reply = complete(client, ["1, 2, 3, 4,", "a, b, c, d,"], n=2, max_tokens=2, logprobs=2)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(
        enumerate([" 5", " 5", " e,", " e,"])
    )
    logprobs = reply.choices[2].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" e", ","], [0, 2])
    assert logprobs.token_logprobs == [max(top.values()) for top in logprobs.top_logprobs]
    assert reply.usage.completion_tokens == 8


def test_a_second_turn_reuses_the_first(client):
    first = chat(client)
    complete(client, "Another conversation", max_tokens=1)
    history = [
        *FRANCE,
        first.choices[0].message,
        {"role": "user", "content": [{"type": "text", "text": "And of Italy?"}]},
    ]
    second = chat(client, history)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_concurrent_requests_give_the_answers_they_give_alone(client):
    def continue_counting(start):
        prompt = ", ".join(map(str, range(start, start + 6)))
        return complete(client, prompt, max_tokens=8, logprobs=2).choices[0]

    starts = [1, 11, 21, 31]
    with ThreadPoolExecutor(len(starts)) as pool:
        together = list(pool.map(continue_counting, starts))
    assert together == [continue_counting(start) for start in starts]
    assert together[2].text == ", 27, 28"


def test_a_seed_repeats_and_choices_differ(client):
    def sample():
        reply = complete(client, "Once", temperature=1, seed=7, n=3, max_tokens=6)
        return [choice.text for choice in reply.choices]

    first = sample()
    assert sample() == first
    assert len(set(first)) == 3


def test_logit_bias_moves_the_choice_and_not_the_logprobs(client, prompts):
    def first_token(**fields):
        reply = chat(client, max_completion_tokens=1, logprobs=True, top_logprobs=5, **fields)
        return reply.choices[0].logprobs.content[0]

    plain = first_token()
    best, second = plain.top_logprobs[:2]
    assert (plain.token, plain.logprob, bytes(plain.bytes)) == (best.token, best.logprob, b"The")
    assert 0.5 < sum(math.exp(entry.logprob) for entry in plain.top_logprobs) <= 1
    biased = first_token(logit_bias={str(prompts.tokenizer.encode("The")[0]): -100})
    assert (biased.token, biased.logprob) == (second.token, second.logprob)


def test_errors_arrive_as_the_clients_exceptions(client):
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="wrong"))
    with pytest.raises(openai.BadRequestError) as caught:
        complete(client, "1" * 512, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_serves_from_the_default_config_and_drains_on_sigterm(smol_gguf, tmp_path):
    (tmp_path / "ntx").mkdir()
    model = tmp_path / "modèle one.gguf"
    model.symlink_to(smol_gguf("q8_0"))
    config = Config(str(model), RuntimeOptions("cpu", ctx=256, threads=1), ServerSettings(port=0))
    write_config(tmp_path / "ntx" / "config.toml", config, "")
    with serving(XDG_CONFIG_HOME=str(tmp_path)) as (process, client):
        stream = chat(client, stream=True, max_completion_tokens=40, extra_body={"ignore_eos": True})
        assert next(stream).model == "modèle one"
        process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        output, log = process.communicate(timeout=PATIENCE)
    assert (process.returncode, output) == (0, "")
    assert "France" not in log and "Traceback" not in log


@pytest.mark.parametrize("drain_seconds", [0, 1000])
def test_the_deadline_or_a_second_signal_ends_the_drain(smol_gguf, drain_seconds):
    with serving(smol_gguf("q8_0"), *SMALL, "--port", "0", "--drain-seconds", drain_seconds) as (
        process,
        client,
    ):
        stream = chat(client, stream=True, n=8, max_completion_tokens=500, extra_body={"ignore_eos": True})
        process.send_signal(signal.SIGINT)
        if drain_seconds:
            assert "Stopping" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert process.wait(PATIENCE) == 0
