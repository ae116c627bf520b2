"""`--watch` on a store."""

import shutil
import zipfile

import pytest
import requests
from engines.test_modes import workflow
from support.gateway import gateway
from support.rig import wait_for
from support.rollouts import managed, pack, said, saying, traffic

pytestmark = pytest.mark.server


def until_it_says(server, text):
    wait_for(lambda: said(server.url) == text, 90, server.output)


def until_logged(server, text):
    wait_for(lambda: text in server.output(), 90, server.output)


def test_a_workflow_follows_its_nodes_archive_and_counts_its_calls(tmp_path):
    store = tmp_path / "store"
    pack(store, saying("one"))
    workflow(store, "flow", {"models": {"node": {"url": "m.mar"}}, "dag": {"node": []}})
    with gateway(store, "--watch") as server:
        assert said(server.url, "flow") == "one flow__node 1.0"
        assert 'requests_total{method="inner",model="flow__node"' in requests.get(f"{server.url}/metrics").text
        pack(store, saying("two"))
        wait_for(lambda: said(server.url, "flow") == "two flow__node 1.0", 30, server.output)


def test_files_that_are_half_copied_broken_renamed_or_swapped(tmp_path):
    store = tmp_path / "store"
    pack(store, saying("one"))
    (store / "junk.mar").write_text("junk")
    whole = pack(tmp_path / "built", saying("two"), "2.0").read_bytes()
    with managed(store, "--watch") as (server, manage), traffic(server.url, callers=2):
        assert manage("PUT", "/models/m?min_worker=2&synchronous=true").ok
        (store / "m.mar").write_bytes(whole[:300])
        until_logged(server, "m.mar is not a model archive")
        (store / "m.mar").write_bytes(whole)
        until_logged(server, "Unloaded m 1.0")
        assert (said(server.url), manage("GET", "/models/m").json()[0]["minWorkers"]) == ("two m 2.0", 2)

        shutil.copy(store / "m.mar", store / "twin.mar")
        until_logged(server, "and so is")
        (store / "m.mar").unlink()
        wait_for(lambda: manage("GET", "/models/m").json()[0]["modelUrl"] == "twin.mar", 60, server.output)

        broken = pack(tmp_path / "built", "raise RuntimeError('three is broken')", "3.0")
        (store / "twin.mar").unlink()
        broken.replace(store / "m3.mar")
        until_logged(server, "three is broken")
        pack(store, saying("mended"), "0.9", "m3.mar")
        until_it_says(server, "mended m 0.9")


@pytest.mark.parametrize("engine", ["native", "torchserve"])
def test_an_unpacked_folder_behind_a_link_that_kubernetes_swaps(tmp_path, engine):
    store = tmp_path / "store"

    def publish(word):
        writes = "open('cache.txt', 'a').write('a handler may write beside its files')\n"
        zipfile.ZipFile(pack(tmp_path / "built", writes + saying(word))).extractall(store / f"..{word}" / "m")
        (store / "..next").symlink_to(f"..{word}")
        (store / "..next").replace(store / "..data")

    publish("one")
    (store / "m").symlink_to("..data/m")
    with gateway(store, "--watch", "--engine", engine) as server:
        with traffic(server.url, callers=2):
            publish("two")
            shutil.rmtree(store / "..one")
            until_it_says(server, "two m 1.0")
        assert not (store / "m" / "cache.txt").exists()
        (store / "m").unlink()
        wait_for(lambda: requests.get(f"{server.url}/v2/models/m", timeout=10).status_code == 404, 30, server.output)
        assert server.output().count("Loading m 1.0") == 2
