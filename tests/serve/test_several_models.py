"""Settings for each model, models side by side, the store on request, and mapped names."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest
from ntx.model.synth import Dimensions, write_random_model

from ntx.errors import BudgetError, EngineError, UsageError
from ntx.gguf.file import GgufFile
from ntx.library.turns import Turns
from ntx.plan.config import Config, load_config, write_config
from ntx.plan.lineup import ModelTable
from ntx.runtime import devices
from ntx.runtime.devices import OpenDevice
from ntx.serve import keeper
from ntx.store.shelf import Shelf, StoredModel
from tests.engine.backends import selecting
from tests.serve.house import House, ram_beyond_this_process
from tests.serve.rig import CHAT, HELLO, wait_until
from tests.support.small_gguf import CHAT_KEYS, write_small_gguf

CPU = '[runtime]\ndevice = "cpu"\nthreads = 1\nctx = 256\n'
TWO = '[models.big]\nmodel = "big.gguf"\n[models.small]\nmodel = "small.gguf"\n'
# Its KV cache takes a KiB for each token, and no RAM until it is used.
ROOMY = "kv_tokens = 300000\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    for name, width in (("big", 512), ("small", 256)):
        write_random_model(name, Dimensions(2, width, 512, 4, 2, 64, 1024), folder / f"{name}.gguf", "q8_0")
    write_small_gguf(folder / "short.gguf", CHAT_KEYS)
    return folder


@pytest.fixture
def folder(originals, tmp_path, monkeypatch):
    monkeypatch.setenv("NTX_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return shutil.copytree(originals, tmp_path / "models")


@pytest.fixture
def serve(folder):
    houses = []

    def start(text):
        houses.append(House(folder, text))
        return houses[-1]

    yield start
    for house in houses:
        house.close()


def store(path, origin, quant="q8_0"):
    shelf = Shelf(origin.lower().replace("/", "--"))
    with shelf.locked():
        target = shelf.make_room(quant) / "model.gguf"
        shutil.copy(path, target)
        shelf.record(StoredModel(origin, quant, target, ""))
    return target


def contexts(house):
    return {model["id"]: model["max_model_len"] for model in house.call("/v1/models").json["data"]}


def test_tables_and_further_models_start_beside_the_file(folder, monkeypatch):
    (path := folder / "config.toml").write_text(
        '[server]\nalso = ["a=big.gguf", "small.gguf", "b=owner/repo:q4_0", "c=weights:q8_0"]\n'
        '[models."q3.5"]\nmodel = "big.gguf"\ndraft = "small.gguf"\nchat_template = "t.jinja"\nparallel = 2\n'
    )
    (folder / "weights").mkdir()
    config = load_config(path)
    also = (f"a={folder}/big.gguf", f"{folder}/small.gguf", "b=owner/repo:q4_0", f"c={folder}/weights:q8_0")
    own = {"draft": f"{folder}/small.gguf", "chat_template": folder / "t.jinja"}
    assert (config.server.also, config.models) == (also, {"q3.5": ModelTable(f"{folder}/big.gguf", own, 2)})
    write_config(path, config)
    assert load_config(path) == config
    write_config(path, Config())
    assert "[models" not in path.read_text()  # which the first release would refuse


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[models.a]\nctxx = 1", r"'ctxx' in \[models.a\].*'ctx'"),
        ("[models.qwen3.5]\nctx = 1", "needs quotes"),
        ('[models.a]\nram = "1G"', r"all models.*\[runtime\]"),
        ("[models.a]\nport = 1", r"all models.*\[server\]"),
        ("[models.a]\nctx = 0", r"\[models.a\], ctx must be at least 1"),
        ("[models.a]\nparallel = 0", "parallel must be between"),
        ('[models.a]\nkeep_loaded = "yes"', "true or false"),
        ('[models.""]\nctx = 1', "empty name"),
        ("[models]\na = 1", "must be a table"),
        ("models = 1", "must be tables"),
        ('model = "big.gguf"\n[models.bug]\nctx = 1', r"\[models.bug\] is for no model.*big"),
        ('model = "big.gguf"\n[models.big]\nmodel = "small.gguf"', "a name of its own"),
        ('model = "big.gguf"\n[server]\nmap_model = ["x*=nobody"]', "NAME is one of: big"),
        ('model = "big.gguf"\n[server]\nmap_model = ["big"]', "PATTERN=NAME"),
    ],
)
def test_mistakes_are_named(serve, text, message):
    with pytest.raises(UsageError, match=message):
        serve(text)


def test_each_model_has_its_own_settings_and_both_stay_loaded(serve):
    house = serve(f'model = "big.gguf"\n{CPU}[models.small]\nmodel = "small.gguf"\nctx = 128\nparallel = 2')
    assert (contexts(house), house.loaded()) == ({"big": 256, "small": 128}, {"big"})
    alone = [house.ask(name, max_tokens=40).json["choices"] for name in ("big", "small")]
    runners = house.runner("big"), house.runner("small")
    assert alone[0] != alone[1] and [at.plan.limits.sequences for at in runners] == [16, 2]
    with ThreadPoolExecutor(2) as pool:
        together = pool.map(lambda name: house.ask(name, max_tokens=40).json["choices"], ["big", "small"])
        assert list(together) == alone
    assert (house.runner("big"), house.runner("small")) == runners
    assert house.call("/metrics").data.count(b"ntx_model_loaded{") == 2


def test_the_budget_counts_a_cache_that_is_still_empty(serve):
    roomy = "".join(f'[models.{name}]\nmodel = "big.gguf"\n{ROOMY}' for name in ("one", "two"))
    house = serve(f'{CPU}{ram_beyond_this_process(560)}\n{roomy}[models.small]\nmodel = "small.gguf"')
    for name, loaded in (("small", {"one", "small"}), ("two", {"two", "small"}), ("one", {"one"})):
        assert (house.answerer(name), house.loaded()) == (name, loaded)


@pytest.fixture
def emulated_gpu(monkeypatch):
    for name, value in selecting("emulated")[1].items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("first", ["cuda", "cpu"])
def test_the_ram_that_cuda_takes_counts_as_the_programs(serve, emulated_gpu, monkeypatch, first):
    """The emulator takes next to none, so ballast stands for a driver's."""
    open_cuda, ballast = devices._open_cuda, []

    def with_ballast(library):
        ballast[:] = ballast or [b"x" * (400 << 20)]
        return open_cuda(library)

    monkeypatch.setattr(devices, "_open_cuda", with_ballast)
    runtime = f"[runtime]\nthreads = 1\nctx = 64\n{ram_beyond_this_process(300)}\n"
    text = f'{runtime}[models.big]\nmodel = "big.gguf"\ndevice = "{first}"\n'
    if first == "cuda":
        with pytest.raises(BudgetError, match="of RAM"):
            serve(text)
    else:
        house = serve(f'{text}[models.small]\nmodel = "small.gguf"\ndevice = "cuda"')
        assert "of RAM" in house.call("/api/generate", {"model": "small"}).json["error"]
        assert house.loaded() == {"big"}


def test_on_a_gpu_a_model_stays_only_if_it_costs_the_next_no_vram(serve, emulated_gpu):
    on_cpu = '[models.aside]\nmodel = "small.gguf"\ndevice = "cpu"\n'
    gpu = '[runtime]\ndevice = "cuda"\nthreads = 1\nctx = 64\n'
    roomy = serve(gpu + TWO)
    assert roomy.call("/api/generate", {"model": "small"}).status == 200
    assert roomy.loaded() == {"big", "small"}
    needed = roomy.runner("big").plan.vram_bytes
    house = serve(f"{gpu}vram = {needed + (8 << 20)}\n{TWO}{on_cpu}")
    for name, loaded in (("aside", {"big", "aside"}), ("small", {"small", "aside"})):
        assert house.call("/api/generate", {"model": name}).status == 200
        assert house.loaded() == loaded
    assert house.runner("aside").tier_bytes["A"] == house.runner("small").tier_bytes["B"] == 0


def test_a_kept_model_outlasts_idleness_and_others(serve):
    house = serve(f'model = "big"\n{CPU}[server]\nidle_unload = 1\n{TWO}keep_loaded = true')
    wait_until(lambda: house.loaded() == {"small"})
    assert (house.answerer(""), house.loaded()) == ("big", {"big", "small"})


def test_each_model_gets_what_it_can_have_of_the_common_settings(serve, folder):
    metadata = GgufFile.open(folder / "short.gguf").metadata
    trained = metadata.count("llama.context_length")
    common = f'[runtime]\ndevice = "cpu"\nthreads = 1\nctx = {2 * trained}\nkv_type = "q8_0"\n'
    house = serve(f'model = "big.gguf"\n{common}[server]\nalso = ["short.gguf"]')
    assert (house.answerer("short"), contexts(house)) == ("short", {"big": 2 * trained, "short": trained})


def test_a_common_cache_size_that_is_too_much_for_one_model_gives_way(serve):
    common = f"{CPU}kv_tokens = 4000000\n{ram_beyond_this_process(300)}\n"
    house = serve(f'model = "big.gguf"\n{common}[server]\nalso = ["small.gguf"]\n[models.big]\nkv_tokens = 1')
    assert house.answerer("small") == "small"


@pytest.mark.parametrize("own", ["ctx = 10000000", "kv_tokens = 4000000", "self_spec = true", ""])
def test_a_load_that_must_fail_unloads_nothing(serve, folder, own):
    house = serve(f"{CPU}{ram_beyond_this_process(300)}\n{TWO}{own}")
    runner = house.runner("big")
    if not own:
        (folder / "small.gguf").unlink()
    assert house.ask("small").json["error"]["code"] == "model_not_loaded"
    assert house.runner("big") is runner and house.call("/health").status == 200


def test_names_are_mapped_in_order_and_real_ones_come_first(serve):
    house = serve(f'{CPU}[server]\nmap_model = ["claude-*haiku*=small", "claude-*=big", "*l=big"]\n{TWO}')
    names = ["Claude-3-5-Haiku-latest", "claude-opus", "small", "SMALL:latest"]
    assert list(map(house.answerer, names)) == ["small", "big", "small", "small"]
    assert house.call("/v1/messages", HELLO | {"model": "claude-haiku"}).json["model"] == "small"
    assert house.call("/v1/models/claude-opus").json["id"] == "big"
    assert (house.ask("gpt-5").status, list(contexts(house))) == (404, ["big", "small"])


def test_any_stored_model_is_served_as_it_arrives(serve, folder):
    store(folder / "big.gguf", "Owner/Big")
    store(folder / "big.gguf", "owner/damaged").write_bytes(b"GGUF")
    house = serve(f'{CPU}[server]\nany_stored = true\n[models."owner/small:q4_0"]\nctx = 64')
    client = ollama.Client(host=f"http://127.0.0.1:{house.port}")
    assert (house.call("/health").status, house.loaded(), house.ask("small").status) == (200, set(), 404)
    small = store(folder / "small.gguf", "owner/small", "q4_0")
    store(folder / "small.gguf", "/home/someone/tuned")
    names = ["tuned:q8_0", "Owner/Big:q8_0", "owner/small:q4_0"]
    assert [model.model for model in client.list().models] == list(contexts(house)) == names
    assert list(map(house.answerer, ["owner/big", "small"])) == names[1:]
    running = {model.model: (model.context_length, model.size) for model in client.ps().models}
    assert running.keys() == set(names[1:]) and running[names[2]] == (64, small.stat().st_size)
    assert house.call("/tokenize", {"model": "tuned", "content": "Hi"}).json["tokens"]
    small.unlink()
    assert (list(contexts(house)), house.loaded()) == (names[:2], set(names[1:]))


def test_ollamas_models_are_served_each_with_its_own_system_prompt(serve, folder, tmp_path):
    (blobs := tmp_path / "ollama/blobs").mkdir(parents=True)
    shutil.copy(folder / "small.gguf", blobs / f"sha256-{'0' * 64}")
    (blobs / f"sha256-{'1' * 64}").write_text("You are Mario.")
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digit * 64}"}
        for kind, digit in (("model", "0"), ("system", "1"))
    ]
    for name, count in (("base", 1), ("mario", 2)):
        (manifests := tmp_path / "ollama/manifests/registry.ollama.ai/library" / name).mkdir(parents=True)
        (manifests / "latest").write_text(json.dumps({"layers": layers[:count]}))
    house = serve(f'model = "ollama:base"\n{CPU}[server]\nany_stored = true')
    assert list(contexts(house)) == ["ollama:base", "mario:latest"]
    base, mario = (house.ask(name).json["usage"]["prompt_tokens"] for name in ("base", "mario"))
    assert base < mario


def test_a_request_reaches_no_file_and_no_hub(serve, folder, monkeypatch):
    from ntx.store import models

    stored = store(folder / "small.gguf", "owner/small")
    house = serve(f'model = "{stored}"\n{CPU}[server]\nany_stored = true')
    monkeypatch.setattr(models, "look_up", lambda name: pytest.fail("it asked the hub"))
    monkeypatch.chdir(folder)
    for name in ("big.gguf", str(folder / "big.gguf"), str(stored), "owner/other", "owner/small:q4_0"):
        assert house.ask(name).status == 404
    assert (house.answerer("owner/small:q8_0"), list(contexts(house))) == ("model", ["model"])


def test_a_stream_that_nobody_reads_holds_up_no_swap(serve):
    house = serve(f"{CPU}{ROOMY}{ram_beyond_this_process(500)}\n{TWO}{ROOMY}")
    flood = {"stream": True, "n": 16, "max_tokens": 200, "ignore_eos": True, "logprobs": True}
    unread = house.send(CHAT, HELLO | flood | {"model": "big", "top_logprobs": 20})
    wait_until(lambda: house.service.metrics.generated_tokens)
    assert (house.answerer("small"), house.loaded()) == ("small", {"small"})
    assert house.service.allowance.held, "the stream was too short to fill the sockets"
    assert unread.getresponse().read().endswith(b"data: [DONE]\n\n")


def test_health_fails_while_loads_do_and_mends_unasked(serve, folder, monkeypatch):
    monkeypatch.setattr(keeper, "RETRY_SECONDS", 0.05)
    house = serve(f'model = "big.gguf"\n{CPU}[server]\nidle_unload = 1')
    before = house.ask("").json["choices"]
    wait_until(lambda: not house.loaded())
    (folder / "big.gguf").unlink()
    assert (house.ask("").status, house.call("/health").json) == (503, {"status": "failing"})
    (folder / "small.gguf").rename(folder / "big.gguf")
    wait_until(lambda: house.call("/health").status == 200)
    assert house.ask("").json["choices"] != before


def failing(*arguments):
    raise EngineError("CUDA could not run: an illegal memory access was encountered.")


def test_a_model_whose_passes_keep_failing_is_loaded_afresh(serve):
    house = serve(f'model = "big.gguf"\n{CPU}')
    house.runner("big").forward = failing
    assert [house.ask("").status for _ in range(3)] == [500] * 3
    wait_until(lambda: house.call("/health").json == {"status": "ok"})
    assert (house.ask("").status, house.fault) == (200, None)


def test_a_gpu_that_is_lost_ends_the_server(serve, emulated_gpu, monkeypatch):
    house = serve('model = "small.gguf"\n[runtime]\ndevice = "cuda"\nthreads = 1\nctx = 64')
    house.runner("small").forward = failing
    monkeypatch.setattr(OpenDevice, "memory", failing)
    assert house.ask("").status == 500
    wait_until(lambda: house.fault)
    assert "GPU is lost" in str(house.fault)


def test_sampling_defaults_and_a_template_belong_to_their_model(serve, folder):
    (folder / "own.jinja").write_text("{{ messages[-1].content }}")
    same = '[models.same]\nmodel = "small.gguf"\ntemperature = 0\n'
    house = serve(f'model = "small.gguf"\n{CPU}temperature = 5\nchat_template = "own.jinja"\n{same}')
    ask = {"temperature": None, "max_tokens": 20, "ignore_eos": True}
    hot, cold = ([house.ask(name, **ask).json for _ in range(2)] for name in ("small", "same"))
    assert hot[0]["choices"] != hot[1]["choices"] and cold[0]["choices"] == cold[1]["choices"]
    assert hot[0]["usage"]["prompt_tokens"] < cold[0]["usage"]["prompt_tokens"]


def test_a_turn_lasts_as_long_as_the_pass_before_it():
    now = [0.0]
    turns = Turns(lambda: now[0])
    turns.take()
    turns.give_back(8)
    turns.take()
    now[0] = 9
    assert not turns.is_up()  # nobody waits
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(turns.take)
        wait_until(turns.is_up)
        now[0] = 7
        assert not turns.is_up() and not other.done()
        turns.give_back()
