"""A prompt's log-probabilities are the model's, whatever is cached and whoever shares the passes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx.decode.draft.pacing import FixedSize
from ntx.decode.logprobs import logprobs_of
from ntx.decode.request import AnswerSettings, Request
from tests.decode.test_drafting import Model, answers, drafting, request

STEM = list(b"abcd" * 25)


def scoring(prompt, top=1, **more):
    return Request(prompt, AnswerSettings(max_tokens=9, top_logprobs=top, scores_prompt=True, **more))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    asked=st.lists(
        st.tuples(
            st.integers(1, 100), st.lists(st.integers(97, 100), max_size=3), st.sampled_from([None, 0, 2])
        ),
        min_size=2,
        max_size=6,
    ),
    parallel=st.integers(1, 4),
    logit_rows=st.sampled_from([4, 5, 32]),
    pages=st.sampled_from([4, 7, 32]),
    kinds=st.sampled_from(["", "lookup"]),
)
def test_they_are_those_of_plain_passes(asked, parallel, logit_rows, pages, kinds):
    scheduler = drafting(
        kinds, FixedSize(4), parallel, max_logit_rows=logit_rows, kv_pages=pages, max_rows=20
    )
    prompts = [(STEM[:length] + tail, top) for length, tail, top in asked]
    _, generations = answers(
        scheduler, [request(at, 9) if top is None else scoring(at, top) for at, top in prompts]
    )
    for (prompt, top), generation in zip(prompts, generations, strict=True):
        if top is not None:
            expected = [
                logprobs_of(Model().predict(prompt[:at]), prompt[at], top) for at in range(1, len(prompt))
            ]
            assert generation.scores.known == expected
    assert scheduler.pool.available == pages


@pytest.mark.parametrize("parallel", [1, 4])
def test_the_choices_of_a_question_share_its_passes(parallel):
    choices = [scoring([*STEM, choice, 97], prompt_only=True) for choice in b"abcd"]
    said, generations = answers(drafting("", None, parallel, max_logit_rows=16), choices)
    assert [at.cached_tokens >= 95 for at in generations] == [False, True, True, True]
    assert [len(at) for at in said] == [1] * 4 and generations[0].tokens == choices[0].prompt
