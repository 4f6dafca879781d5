"""Generating, chatting, streaming and batches, alone and from several threads."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ntx
from tests.cli.process import PATIENCE, run_json

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 12}
PROMPTS = ["pear", "apple", "fig", "apples and more", "kiwi"]
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}
CALL = '<tool_call>\n{"name": "clock", "arguments": {"zone": "Zürich"}}\n</tool_call>'


def test_generate_gives_the_tokens_of_transformers(tiny_model):
    tiny, prompt = tiny_model("llama2"), [1, 300, 301, 302]
    with ntx.load(f"{tiny.folder}:f16", device="cpu", threads=1, ctx=64) as model:
        answer = model.generate(np.array(prompt), top_logprobs=2, **GREEDY)
    assert answer.tokens == tiny.logits(prompt + answer.tokens)[3:-1].argmax(axis=1).tolist()
    assert [at.top[0] for at in answer.logprobs] == [
        (token, at.chosen) for token, at in zip(answer.tokens, answer.logprobs, strict=True)
    ]
    assert (answer.prompt_tokens, answer.finish_reason, answer.timings.passes) == (4, "length", 11)
    assert answer.timings.decode_tok_s == pytest.approx(11 / answer.timings.decode_seconds)


def test_the_defaults_are_those_of_the_command_line(model, path):
    printed = run_json(path, "-p", "Hi", "--seed", 5, "-n", 40, "--ignore-eos")
    answer = model.chat("Hi", seed=5, max_tokens=40, ignore_eos=True)
    assert (answer.tokens, answer.text) == (printed["tokens"], printed["text"])


def test_a_chat_sets_reasoning_apart_and_raw_text_does_not(model, steering):
    written = "<think>\nHm, é.\n</think>\n\nYes."
    steering.say(written)
    stream = model.chat(({"role": "user", "content": "Well?"},), stream=True)
    chunks = list(stream)
    assert ["".join(at.reasoning for at in chunks), "".join(at.text for at in chunks)] == ["Hm, é.", "Yes."]
    assert stream.answer.message == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm, é."}
    assert [at.token for at in chunks] == stream.answer.tokens
    steering.say(written)
    assert model.generate("Well?", stop="s.").text == written[:-2]


def test_a_call_is_read_unless_it_is_cut_short(load, steering):
    with load(ctx=1024) as model:
        steering.say(CALL)
        answer = model.chat("Time?", tools=[CLOCK])
        (call,) = answer.tool_calls
        assert (call.name, call.arguments, answer.finish_reason) == (
            "clock",
            {"zone": "Zürich"},
            "tool_calls",
        )
        assert json.loads(answer.message["tool_calls"][0]["function"]["arguments"]) == call.arguments
        steering.say(CALL)
        cut = model.chat("Time?", tools=[CLOCK], max_tokens=CALL.index("rich"))
        assert (cut.tool_calls, cut.finish_reason) == ([], "length")


def test_a_schema_holds_a_random_model(model):
    answers = model.batch(
        [[{"role": "user", "content": text}] for text in PROMPTS],
        schema={"enum": [1, "b"]},
        thinking_budget=20,
    )
    assert {json.loads(answer.text) for answer in answers} <= {1, "b"}


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda model: model.generate("a", temp=0), "Did you mean 'temperature'"),
        (lambda model: model.generate("a", schema={}), "Unknown setting 'schema'"),
        (lambda model: model.generate("a", temperature="hot"), "temperature: "),
        (lambda model: model.generate("a", temperature=-1), "temperature must be between"),
        (lambda model: model.generate("a", max_tokens=2.5), "max_tokens: "),
        (lambda model: model.generate("a", stop=[1]), r"stop\[0\]"),
        (lambda model: model.generate("a", logit_bias={999: 1}), "between 0 and 258"),
        (lambda model: model.generate(None), "A prompt is a string"),
        (lambda model: model.generate(b"a"), "A prompt is a string"),
        (lambda model: model.generate(["a", "b"]), "several prompts to `batch`"),
        (lambda model: model.generate([]), "empty"),
        (lambda model: model.generate([10**30]), "between 0 and 258"),
        (lambda model: model.generate("a" * 600), "maximum context length is 512"),
        (lambda model: model.chat([]), "messages: "),
        (lambda model: model.chat(None), "messages: "),
        (lambda model: model.chat([{"role": "user"}]), r"messages\[0\].content"),
        (lambda model: model.chat("a", tools=[print]), "tools is not plain JSON"),
        (lambda model: model.chat("a", schema="{}"), "schema must be"),
        (lambda model: model.chat("a", schema={"type": "fruit"}), "cannot be enforced"),
        (lambda model: model.chat("a", schema={}, ignore_eos=True), "ignore_eos goes with"),
        (lambda model: model.batch("ab"), "Give a list of prompts"),
        (lambda model: model.batch(["a"], schema={}), "needs a list of messages"),
        (lambda model: model.batch(["a", "a" * 600]), r"^prompts\[1\]: The prompt has"),
    ],
)
def test_a_wrong_request_is_refused_before_any_pass(model, steering, use, words):
    with pytest.raises(ntx.UsageError, match=words):
        use(model)
    assert not steering.passes


def test_a_batch_keeps_its_order_and_shares_passes(load, steering):
    prompts = [*PROMPTS, [{"role": "user", "content": "Hi"}], [1, 9]]
    with load(parallel=3, exact=True) as model:
        alone = [model.batch([prompt], **GREEDY)[0].tokens for prompt in prompts]
        assert len(set(map(tuple, alone))) == len(prompts)
        assert [answer.tokens for answer in model.batch(iter(prompts), **GREEDY)] == alone
        assert model.batch([]) == []
    assert max(steering.passes) == 3


def test_threads_get_their_own_answers(load):
    def ask(index):
        prompt = PROMPTS[index % len(PROMPTS)]
        if index % 2:
            return [chunk.token for chunk in model.chat(prompt, stream=True, **GREEDY)]
        return model.generate(prompt, **GREEDY).tokens

    with load(kv_tokens=4096, exact=True) as model, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(40))) == list(map(ask, range(10))) * 4


def leave_the_loop(stream):
    for _ in stream:
        break
    return stream


def leave_the_block(stream):
    with stream:
        next(stream)
    return stream


@pytest.mark.parametrize("leave", [leave_the_loop, leave_the_block, next])
def test_leaving_a_stream_cancels_it(load, steering, leave):
    with load(parallel=1) as model:
        steering.hold(after=1)
        try:
            _kept = leave(model.generate("a", ignore_eos=True, stream=True))
        finally:
            steering.resume()
        assert len(model.generate("b", **GREEDY).tokens) == 12
    assert len(steering.passes) <= 2 + 12


def test_another_thread_may_close_a_stream_that_is_waited_for(model, steering):
    steering.hold()
    stream = model.generate("a", stream=True)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, stream)
        stream.close()
        assert reading.result(PATIENCE) == []
    assert stream.answer.finish_reason is None


def test_ctrl_c_cancels_a_batch_and_leaves_the_model_usable(model, steering):
    def press():
        steering.entered.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    steering.hold()
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=press).start()
        model.batch(PROMPTS, ignore_eos=True)
    steering.resume()
    assert len(model.generate("b", **GREEDY).tokens) == 12
    assert len(steering.passes) <= 1 + 12


def test_closing_fails_a_call_under_way(model, steering):
    steering.hold()
    with ThreadPoolExecutor(2) as pool:
        call = pool.submit(model.generate, "a", ignore_eos=True)
        steering.entered.wait()
        closing = pool.submit(model.close)
        while model._session._running:
            threading.Event().wait(0.01)
        assert not closing.done()  # the pass still uses the model
        steering.resume()
        with pytest.raises(ntx.UsageError, match="closed"):
            call.result(PATIENCE)


def test_a_failed_pass_fails_only_its_call(model, steering):
    expected = model.generate("a", **GREEDY).tokens
    steering.faults = [ntx.EngineError("A read failed.")]
    with pytest.raises(ntx.EngineError, match="A read failed"):
        list(model.generate("a", stream=True))
    assert model.generate("a", **GREEDY).tokens == expected


@pytest.mark.parametrize(
    ("fault", "words"), [(KeyError(3), "Please report it"), (MemoryError(), "Out of memory")]
)
def test_a_crash_of_the_worker_is_raised_and_not_waited_out(model, steering, capfd, fault, words):
    steering.faults = [fault]
    for _ in range(2):
        with pytest.raises(ntx.EngineError, match=words) as raised:
            model.generate("a")
        assert raised.value.__cause__ is fault
    assert capfd.readouterr() == ("", "")
