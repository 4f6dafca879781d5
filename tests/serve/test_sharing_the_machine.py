"""Unloading when idle, and swapping between models."""

import json
import math
import re
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.cli.process import SMALL, assert_refused, ntx
from tests.nvme.rig import setup_command
from tests.serve.process import serving
from tests.serve.rig import wait_until

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


def ask(client, model):
    return client.chat.completions.create(
        model=model, messages=FRANCE, temperature=0, max_tokens=8, logprobs=True
    )


def health(client):
    with urllib.request.urlopen(str(client.base_url.join("/health"))) as response:
        return json.load(response)["status"]


def test_idle_model_gives_its_memory_back_and_returns(smol_gguf, tmp_path):
    path = shutil.copy(smol_gguf("q8_0"), tmp_path)
    with serving(path, *SMALL, "--port", 0, "--idle-unload", 2) as (process, client):
        memory = psutil.Process(process.pid).memory_info
        first = ask(client, "any").choices[0]
        loaded = memory().rss
        wait_until(lambda: loaded - memory().rss > 0.9 * smol_gguf("q8_0").stat().st_size)
        assert health(client) == "unloaded"

        moved = shutil.move(path, tmp_path / "elsewhere")
        with pytest.raises(openai.InternalServerError, match="could not be loaded"):
            ask(client, "any")
        shutil.move(moved, path)
        assert ask(client, "any").choices[0] == first


def test_models_swap_by_name(smol_gguf):
    flags = ["--port", 0, "--model-name", "eight", "--also", f"four={smol_gguf('q4_0')}", "--exact"]
    with serving(smol_gguf("q8_0"), *SMALL, *flags) as (_, client):
        assert [model.id for model in client.models.list()] == ["eight", "four"]
        with pytest.raises(openai.NotFoundError, match="'eight', 'four'"):
            ask(client, "five")
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda name: ask(client, name), ["four", "eight"] * 2))
    assert [answer.model for answer in answers] == ["four", "eight"] * 2
    four, eight, *again = (answer.choices[0] for answer in answers)
    assert again == [four, eight] and four != eight


def test_two_models_cannot_share_a_name(smol_gguf):
    assert_refused(ntx("serve", smol_gguf("q4_0"), "--port", 0, "--also", smol_gguf("q4_0")), 2, "NAME=MODEL")


def test_a_config_is_planned_with_the_servers_workspace(smol_gguf, tmp_path):
    flags, config = [smol_gguf("q4_0"), *SMALL, "--ram", "1M"], tmp_path / "config.toml"
    refusals = (
        ntx("serve", *flags, "--port", 0),
        ntx("plan", *flags, "--write-config", config),
        setup_command("config", *flags, "--output", config),
    )
    served, *planned = (re.search(r"workspace [^,]+", refusal.stderr)[0] for refusal in refusals)
    assert planned == [served, served]


def test_server_starts_in_the_least_ram_that_a_written_config_accepts(smol_gguf, tmp_path):
    def plan(ram):
        return ntx(
            "plan", smol_gguf("q4_0"), *SMALL, "--ram", ram, "--write-config", tmp_path / "config.toml"
        )

    needed = float(re.search(r"needs ([\d.]+) MiB", plan("1M").stderr)[1])
    assert plan(f"{math.ceil(needed) + 8}M").returncode == 0  # what a process holds is rounded to 8 MiB
    with serving("--config", tmp_path / "config.toml", "--port", 0) as (_, client):
        assert health(client) == "ok"
