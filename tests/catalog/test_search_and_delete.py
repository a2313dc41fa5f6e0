"""What a search finds, and what a deletion leaves."""

from huggingface_hub import hf_hub_download, scan_cache_dir

from tests.catalog.files import download, model, weights, weights_of
from tests.support.driving import refusal
from tests.support.hub import COMMIT
from tpuchat.catalog import hub as hub_client
from tpuchat.catalog import local
from tpuchat.catalog.search import search_hub

PACKED = b"GGUF" * 1000


def listed():
    assert not scan_cache_dir(hub_client.cache_of("any/repo").path.parent).warnings  # Such as of a broken link.
    return [one.model for one in local.find()]


def test_search_ranks_text_and_multimodal_models_together(hub):
    tasks = ["text-generation", "image-text-to-text", "text-to-image", "any-to-any"]
    for number in range(12):
        name = f"team/gem-{number}"
        hub.repos[name], hub.tasks[name], hub.downloads[name] = {}, tasks[number % 4], number
    assert [one.downloads for one in search_hub("gem")] == [11, 9, 8, 7, 5, 4, 3, 1, 0]
    assert [one.id for one in search_hub("gem", limit=2)] == ["team/gem-11", "team/gem-9"]


def test_a_search_that_gets_a_web_page_says_so(hub):
    hub.status = 200
    assert "may be a proxy's web page" in refusal(search_hub, "gem")


def test_a_gguf_blob_stays_while_another_name_or_tag_has_it(hub):
    hub.repos["team/packed"], hub.tags["v1"] = {"a.gguf": PACKED, "b.gguf": PACKED}, COMMIT
    hub.push("team/packed", **{"README.md": b"Two"})
    for name, revision in [("a", None), ("b", None), ("b", "v1")]:
        download(f"team/packed/{name}.gguf", revision)
    assert (local.delete("team/packed/a.gguf"), listed()) == (0, ["team/packed/b.gguf"])
    assert local.delete("team/packed/b.gguf") == 0
    hub.status = 500
    assert (download("team/packed/b.gguf", "v1").folder / "b.gguf").read_bytes() == PACKED
    assert (local.delete("team/packed/b.gguf"), listed()) == (len(PACKED), [])
    assert "not in the Hub's cache" in refusal(local.delete, "team/packed/b.gguf")


def test_a_gguf_file_goes_from_the_earlier_commits_of_main_too(hub):
    hub.repos["team/packed"] = {"a.gguf": PACKED}
    download("team/packed/a.gguf")
    hub.push("team/packed", **{"README.md": b"Two"})
    download("team/packed/a.gguf")
    assert (local.delete("team/packed/a.gguf"), listed()) == (len(PACKED), [])


def test_a_gguf_blob_stays_while_another_repo_has_it(xet, tmp_path):
    for name in ("team/one", "team/two"):
        xet.repos[name] = {"a.gguf": PACKED}
        hf_hub_download(name, "a.gguf")
    shared = (download("team/two/a.gguf").folder / "a.gguf").resolve()
    assert shared.is_relative_to(tmp_path / "hub/blobs")
    assert (local.delete("team/one/a.gguf"), listed(), shared.read_bytes()) == (0, ["team/two/a.gguf"], PACKED)
    assert (local.delete("team/two/a.gguf"), shared.exists()) == (len(PACKED), False)


def test_deleting_a_repo_spares_its_forks(hub):
    names = [f"team/fork-{number}" for number in range(6)]
    for name in names:
        hub.repos[name] = model()
        download(name)
    while len(names) > 1:
        local.delete(names.pop())
        assert listed() == names
    hub.status = 500
    assert weights_of(download(names[0])) == weights()
