"""Tools and schemas from a real model, through the clients that people use."""

import enum
import json
import subprocess
import sys

import anthropic
import pydantic
import pytest

from tests.cli.process import PATIENCE, environment
from tests.serve.process import KEY, serving

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
OSLO = [{"role": "user", "content": "What is the weather in Oslo?"}]


class City(enum.StrEnum):
    OSLO = "Oslo"
    PARIS = "Paris"


class Place(pydantic.BaseModel, extra="forbid"):
    city: City
    sunny: bool


SCHEMA = Place.model_json_schema()


@pytest.fixture(scope="module")
def client(smol_gguf):
    flags = ["--device", "cpu", "--ctx", 1024, "--port", 0, "--model-name", "smol", "--lookup", "--exact"]
    with serving(smol_gguf("q8_0"), *flags) as (_, client):
        yield client


@pytest.fixture(scope="module")
def claude(client):
    url = str(client.base_url).removesuffix("/v1/")
    return anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, _strict_response_validation=True)


def test_openai_chat(client):
    ask = {"model": "smol", "temperature": 0, "max_completion_tokens": 60}
    parsed = client.chat.completions.parse(messages=FRANCE, response_format=Place, **ask)
    assert isinstance(parsed.choices[0].message.parsed, Place)

    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(messages=OSLO, **forced, **ask) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, Place.model_validate_json(call.function.arguments).city) == (
        "tool_calls",
        "Oslo",
    )

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Oslo."}
    turns = [*OSLO, choice.message, result]
    assert (
        client.chat.completions.create(messages=turns, tools=tools, tool_choice="none", **ask)
        .choices[0]
        .message.content
    )


def test_openai_responses(client):
    ask = {"model": "smol", "temperature": 0, "max_output_tokens": 40}
    whole = client.responses.create(input=FRANCE[0]["content"], **ask)
    assert "Paris" in whole.output_text
    events = list(client.responses.create(input=FRANCE, stream=True, **ask))
    assert "".join(at.delta for at in events if at.type == "response.output_text.delta") == whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.usage.input_tokens_details.cached_tokens > 0
    assert isinstance(client.responses.parse(input=FRANCE, text_format=Place, **ask).output_parsed, Place)

    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}]
    called = client.responses.create(
        input=OSLO,
        tools=tools,
        tool_choice={"type": "function", "name": "weather"},
        **ask | {"max_output_tokens": 60},
    )
    (call,) = called.output
    Place.model_validate_json(call.arguments)
    turns = [*OSLO, call, {"type": "function_call_output", "call_id": call.call_id, "output": "17 degrees"}]
    short = client.responses.create(input=turns, **ask | {"max_output_tokens": 1})
    assert (short.status, short.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    with pytest.raises(Exception, match="previous_response_id"):
        client.responses.create(input="Hi", previous_response_id=whole.id, **ask)


def test_anthropic(claude):
    ask = {"model": "smol", "max_tokens": 60, "extra_body": {"temperature": 0}}
    whole = claude.messages.create(messages=FRANCE, system="Be brief.", stop_sequences=["."], **ask)
    assert "Paris" in whole.content[0].text and (whole.stop_reason, whole.stop_sequence) == (
        "stop_sequence",
        ".",
    )
    with claude.messages.stream(messages=FRANCE, system="Be brief.", stop_sequences=["."], **ask) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        usage = stream.get_final_message().usage
    counted = claude.messages.count_tokens(model="smol", messages=FRANCE, system="Be brief.").input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens and usage.cache_read_input_tokens
    assert isinstance(claude.messages.parse(messages=FRANCE, output_format=Place, **ask).parsed_output, Place)

    tools = [{"name": "weather", "description": "Tells the weather.", "input_schema": SCHEMA}]
    called = claude.messages.create(
        messages=OSLO, tools=tools, tool_choice={"type": "tool", "name": "weather"}, **ask
    )
    (call,) = called.content
    assert (called.stop_reason, call.name) == ("tool_use", "weather") and Place.model_validate(call.input)
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "17 degrees"}],
    }
    turns = [*OSLO, {"role": "assistant", "content": called.content}, {"role": "user", "content": [result]}]
    assert claude.messages.create(messages=turns, **ask | {"max_tokens": 2}).stop_reason == "max_tokens"


def test_anthropic_errors(claude):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude.with_options(api_key="wrong").messages.create(model="smol", max_tokens=1, messages=FRANCE)
    assert (
        refusal.value.body["type"] == "error"
        and refusal.value.body["error"]["type"] == "authentication_error"
    )
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    for wrong in ([{"role": "user", "content": [image]}], []):
        with pytest.raises(anthropic.BadRequestError, match="messages"):
            claude.messages.create(model="smol", max_tokens=1, messages=wrong)


def llm(client, folder, *arguments):
    model = {"model_id": "ntx", "model_name": "smol", "api_base": str(client.base_url), "api_key_name": "ntx"}
    (folder / "extra-openai-models.yaml").write_text(
        json.dumps([model | {"supports_tools": True, "supports_schema": True}])
    )
    (folder / "keys.json").write_text(json.dumps({"ntx": KEY}))
    command = [
        sys.executable,
        "-m",
        "llm",
        "-m",
        "ntx",
        "-o",
        "temperature",
        "0",
        "-o",
        "max_tokens",
        "60",
        *arguments,
    ]
    options = {
        "env": environment(LLM_USER_PATH=str(folder)),
        "stdin": subprocess.DEVNULL,
        "timeout": 5 * PATIENCE,
    }
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def test_llm_command(client, tmp_path):
    for streaming in ([], ["--no-stream"]):
        assert "Paris" in llm(client, tmp_path, *streaming, FRANCE[0]["content"]).stdout
    Place.model_validate_json(llm(client, tmp_path, "--schema", json.dumps(SCHEMA), "Describe Paris.").stdout)


@pytest.mark.full
def test_llm_command_lets_a_larger_model_choose_to_call_a_tool(smol_gguf, tmp_path):
    tool = 'def weather(city: str) -> str:\n    "Get the current weather in a city."\n    return "17 degrees"'
    with serving(smol_gguf("q8_0", "1.7B"), "--ctx", 1024, "--port", 0) as (_, client):
        result = llm(client, tmp_path, "--functions", tool, "--tools-debug", OSLO[0]["content"])
    assert "weather({'city': 'Oslo'})" in result.stderr and "17" in result.stdout
