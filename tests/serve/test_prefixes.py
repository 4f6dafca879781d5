"""A real server keeps a prompt through all that takes its model away."""

from tests.cli.process import SMALL
from tests.serve.process import serving
from tests.serve.rig import wait_until
from tests.serve.test_sharing_the_machine import health

RULES = " ".join(f"Rule {number}: be brief." for number in range(20))
CHAT = [{"role": "system", "content": RULES}, {"role": "user", "content": "What is the capital of France?"}]


def ask(client, model):
    """The tokens that had to be read, and the answer."""
    fields = {"temperature": 0, "max_tokens": 8, "logprobs": True}
    reply = client.chat.completions.create(model=model, messages=CHAT, **fields)
    usage = reply.usage
    return usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens, reply.choices[0]


def test_a_prompt_survives_an_idle_unload_a_swap_and_a_kill(smol_gguf, tmp_path):
    flags = ["--port", 0, "--model-name", "eight", "--also", f"four={smol_gguf('q4_0')}", "--idle-unload", 1]
    flags += ["--prefix-cache", "100M", "--prefix-cache-dir", tmp_path, "--ram", "320M"]  # for one at a time
    flags += ["--exact"]
    with serving(smol_gguf("q8_0"), *SMALL, *flags) as (_, client):
        whole, answer = ask(client, "eight")
        again = (whole - 1) % 32 + 1, answer
        assert whole > 128 and "Paris" in answer.message.content
        wait_until(lambda: health(client) == "unloaded")
        assert ask(client, "eight") == again
        assert ask(client, "four")[0] == whole
        assert ask(client, "eight") == again
    with serving(smol_gguf("q8_0"), *SMALL, *flags) as (_, client):
        assert ask(client, "eight") == again


def test_nothing_is_kept_unasked(smol_gguf, tmp_path):
    with serving(smol_gguf("q8_0"), *SMALL, "--port", 0, "--prefix-cache-dir", tmp_path) as (_, client):
        ask(client, "any")
    assert not any(tmp_path.iterdir())
