"""The two files of `ntx batch`. The input is the requests, a form feed, and the results so far."""

import contextlib
import json

from ntx.errors import NtxError
from ntx.serve.batch.lines import URLS, Line, read_lines
from ntx.serve.batch.results import Results
from tests.fuzz.targets import Target

_BODIES = (
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "n": 2},
    {"prompt": ["a", [5]], "stream": True},
    {"instructions": "Be brief.", "input": "Hi", "max_output_tokens": 5},
)
_WORDS = [*'\n\r\f\0\ufeff\u2028,"', "\\ud800", "null", "[]", "{}", "1e999", "9" * 400, '"content":', '"n":']


def batch(folder):
    requests, results = folder / "requests.jsonl", folder / "results.jsonl"

    def digests():
        lines = read_lines(requests)
        named = [line for line in lines if line.custom_id is not None]
        assert len({line.custom_id for line in named}) == len(named)
        return {line.custom_id: line.digest("model") if isinstance(line, Line) else None for line in named}

    @contextlib.contextmanager
    def untouched_if_refused():
        before = results.read_bytes()
        try:
            yield
        except NtxError:
            assert results.read_bytes() == before
            raise

    def parse(data):
        for path, content in zip((requests, results), data.partition(b"\f")[::2], strict=True):
            path.write_bytes(content)
        wanted = digests()
        with untouched_if_refused():
            first = Results(results, wanted)
        with first:
            for custom_id in wanted.keys() - first.answered:
                if wanted[custom_id]:
                    first.add_response(custom_id, 200, {})
                else:
                    first.add_error(custom_id, 1, "Bad.")
        try:
            with Results(results, wanted) as second:
                assert second.answered >= {custom_id for custom_id, digest in wanted.items() if digest}
        except NtxError as error:
            raise AssertionError("its own results were refused") from error

    lines = (
        json.dumps({"custom_id": str(at), "method": "POST", "url": url, "body": body})
        for at, (url, body) in enumerate(zip(URLS, _BODIES, strict=True))
    )
    text = "\n".join(lines)
    parse(text.encode())
    seeds = [text.encode() + b"\f" + results.read_bytes()[:-20], text.replace("\n", "\r\n").encode("utf-16")]
    return Target(parse, seeds, [word.encode() for word in _WORDS])
