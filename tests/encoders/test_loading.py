"""Folders, a stand-in for the Hub, records, and checkpoints that cannot be used."""

import copy
import hashlib
import http.server
import json
import pickle
import shutil
import socket
import threading
from pathlib import Path

import huggingface_hub.constants
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from cljax import InputError, encoders
from tests.encoders import tiny

COMMIT = "c0ffee00" * 5


def refused(message, *arguments, **options):
    with pytest.raises(InputError, match=message) as caught:
        encoders.load(*arguments, **options)
    assert "\n" not in str(caught.value)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folders in `hub.root` as the models tiny/NAME, and notes what is asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.asked.append(self.path)
            _, _, name, _, revision, file = self.path.split("/", 5)
            path = server.root / name / file
            tests = {
                "RepoNotFound": (server.root / name).exists(),
                "RevisionNotFound": revision in ("main", COMMIT),
                "EntryNotFound": path.exists(),
            }
            fault = next((code for code, passed in tests.items() if not passed), None)
            body = b"" if fault else path.read_bytes()
            self.send_response(404 if fault else 200)
            headers = {"X-Error-Code": fault} if fault else {"ETag": sha256(body)}
            headers = {} if fault and not server.explains else headers | {"X-Repo-Commit": COMMIT}
            for pair in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*pair)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_GET = do_HEAD

        def log_message(self, *arguments):
            """Keeps the tests' output clean."""

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.asked = tmp_path / "served", []
        server.explains = True
        address = f"http://127.0.0.1:{server.server_port}"
        resolve = socket.getaddrinfo

        def only_this_server(host, port, *arguments, **options):
            if (host, port) != server.server_address:
                pytest.fail(f"a request was about to go to {host}:{port}")
            return resolve(host, port, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.delenv("CLJAX_OFFLINE")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert huggingface_hub.hf_hub_url("tiny/model", "file").startswith(address)
        huggingface_hub.close_session()  # No connection from an earlier test may be reused.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_a_model_is_fetched_once_and_then_loads_with_no_request(hub, tmp_path):
    folder = tiny.write_bert(hub.root / "bert")
    (folder / "modules.json").unlink()
    (folder / "pytorch_model.bin").write_text("never wanted")
    record = encoders.load("tiny/bert").record
    assert (record["name"], record["revision"]) == ("tiny/bert", COMMIT)
    assert record["sha256"] == sha256((folder / "model.safetensors").read_bytes())
    assert all(COMMIT in path or "/main/config.json" in path for path in hub.asked)
    assert not any(".bin" in path for path in hub.asked)
    hub.asked.clear()
    assert encoders.load("tiny/bert").record == encoders.from_record(record).record == record
    assert encoders.from_record(record, folder).record["sha256"] == record["sha256"]
    assert hub.asked == []

    stored = next((tmp_path / "cache").glob("*/snapshots/*/model.safetensors"))
    stored.resolve().chmod(0o644)
    stored.write_bytes(stored.read_bytes()[:-4] + b"oops")
    refused("damaged .its hash is not the Hub's.: delete it", "tiny/bert")


def test_what_the_hub_lacks(hub, monkeypatch):
    (tiny.write_vit(hub.root / "pickled") / "model.safetensors").unlink()
    refused("correct the name", "tiny/mispelt")
    refused("no revision 'v2'", "tiny/pickled", revision="v2")
    refused("pickle .* is never opened", "tiny/pickled")
    hub.asked.clear()
    refused("neither a folder nor a name", "./no/such/folder")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    refused("cannot be reached.*connect once", "tiny/other")
    monkeypatch.setenv("CLJAX_OFFLINE", "1")
    refused("CLJAX_OFFLINE is set", "tiny/other")
    assert hub.asked == []


def test_a_mirror_that_gives_no_reason_for_a_404_lacks_the_file(hub):
    (tiny.write_bert(hub.root / "bert") / "modules.json").unlink()
    hub.explains = False
    assert encoders.load("tiny/bert").record["pooling"] == "mean"


def test_offline_a_pooling_is_never_guessed(hub, monkeypatch):
    tiny.write_bert(hub.root / "bert", pooling="cls_token")
    for file in ("config.json", "model.safetensors", "tokenizer.json"):
        huggingface_hub.hf_hub_download("tiny/bert", file)
    monkeypatch.setenv("CLJAX_OFFLINE", "1")
    refused("pooling is not known.*connect once, or choose the pooling", "tiny/bert")
    with pytest.warns(UserWarning, match="assuming that tiny/bert has no"):
        record = encoders.load("tiny/bert", pooling="class").record
    assert record["preprocessing"]["max_tokens"] == 160
    assert encoders.from_record(record).record == record  # With no warning, which would raise.


def test_a_record_reopens_the_same_encoder_and_no_other(tmp_path):
    folder = tiny.write_vit(tmp_path / "vit")
    first = encoders.load(folder, 24, pooling="class", normalize=False, dtype="bfloat16")
    record = json.loads(json.dumps(first.record))
    assert encoders.from_record(record).record == record
    assert pickle.loads(pickle.dumps(encoders.cached(first))).record == record
    assert copy.deepcopy(first) is first

    moved = shutil.copytree(folder, tmp_path / "moved")
    assert encoders.from_record(record, moved).record == record | {"name": str(moved)}
    for noun, change in {
        "architecture": lambda: edit(folder / "config.json", num_attention_heads=4),
        "weights": lambda: tiny.write_vit(folder, seed=1),
    }.items():
        change()
        with pytest.raises(InputError, match=f"no longer has the {noun}"):
            encoders.from_record(record)
    with pytest.raises(InputError, match="upgrade cljax"):
        encoders.from_record(record | {"format": 99})


def test_a_record_gives_its_features_whatever_the_side_files_say_now(images, tmp_path):
    bert, vit = tiny.write_bert(tmp_path / "bert"), tiny.write_vit(tmp_path / "vit")
    texts = ["My CARD is lost", "send money " * 40 + "to the pin"]
    cases = [(encoders.load(bert), texts), (encoders.load(vit), images)]
    edit(vit / "preprocessor_config.json", image_mean=0.1)
    (bert / "tokenizer_config.json").write_text(
        '{"do_lower_case": false, "truncation_side": "left"}'
    )
    prompts = {"prompts": {"query": "how to "}, "default_prompt_name": "query"}
    (bert / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    for earlier, inputs in cases:
        today = encoders.load(earlier.name)
        assert abs(today(inputs) - earlier(inputs)).max(1).min() > 0.01
        for encoder in (earlier, today):
            np.testing.assert_array_equal(
                encoders.from_record(encoder.record)(inputs), encoder(inputs)
            )
    edit(bert / "tokenizer.json", normalizer=None)
    with pytest.raises(InputError, match="no longer has the preprocessing"):
        encoders.from_record(cases[0][0].record)


def test_one_file_of_weights_outranks_shards_unless_a_record_names_those(tmp_path):
    folder = tiny.write_bert(tmp_path, seed=1)
    names = load_file((folder / "model.safetensors").rename(folder / "part.safetensors"))
    index = {"weight_map": dict.fromkeys(names, "part.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    sharded = encoders.load(folder).record
    single = (tiny.write_bert(folder) / "model.safetensors").read_bytes()
    assert encoders.load(folder).record["sha256"] == sha256(single) != sharded["sha256"]
    assert encoders.from_record(sharded).record == sharded


def test_shards_half_precision_and_old_names(bert, tmp_path):
    folder = shutil.copytree(bert.name, tmp_path / "sharded")
    tensors = {
        "bert." + key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for key, value in load_file(folder / "model.safetensors").items()
    }
    (folder / "model.safetensors").unlink()
    places = {key: f"part{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for part, dtype in (("part0.safetensors", ml_dtypes.bfloat16), ("part1.safetensors", "f2")):
        save_file(
            {k: tensors[k].astype(dtype) for k in tensors if places[k] == part}, folder / part
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    np.testing.assert_allclose(encoders.load(folder)(["my card"]), bert(["my card"]), atol=0.01)


def test_a_checkpoint_may_ask_for_lower_case(tmp_path):
    folder = tiny.write_bert(tmp_path)
    edit(folder / "tokenizer.json", normalizer=None)
    assert encoders.load(folder).prepare(["CARD"])[0, 1] == tiny.VOCABULARY.index("[UNK]")
    edit(folder / "sentence_bert_config.json", do_lower_case=True)
    assert encoders.load(folder).prepare(["CARD"])[0, 1] == tiny.VOCABULARY.index("card")


DENSE = '[{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]'


@pytest.mark.parametrize(
    ("write", "file", "change", "message"),
    [
        (tiny.write_vit, "config.json", {"model_type": "swin"}, "architecture 'swin'.*from_func"),
        (tiny.write_vit, "config.json", {"hidden_act": "mish"}, "activation 'mish'"),
        (tiny.write_vit, "config.json", {"num_hidden_layers": 3}, "no tensor encoder.layer.2"),
        (tiny.write_vit, "config.json", {"num_attention_heads": 5}, "do not fit together"),
        (tiny.write_vit, "config.json", "{", "config.json is damaged"),
        (tiny.write_vit, "config.json", "[]", "do not fit together"),
        (tiny.write_vit, "config.json", None, "has no config.json"),
        (tiny.write_vit, "model.safetensors", "cut short", "model.safetensors is damaged"),
        (tiny.write_vit, "model.safetensors", None, "convert it with"),
        (tiny.write_vit, "preprocessor_config.json", None, "has no preprocessor_config.json"),
        (tiny.write_vit, "preprocessor_config.json", {"crop_size": {"h": 4, "w": 8}}, "not square"),
        (tiny.write_resnet, "config.json", {"architecture": "resnet50d"}, "'resnet50d'"),
        (tiny.write_bert, "config.json", {"position_embedding_type": "x"}, "its attention"),
        (tiny.write_bert, "tokenizer.json", {"model": 1}, "tokenizer.json is damaged"),
        (tiny.write_bert, "modules.json", DENSE, "Dense module"),
        (tiny.write_bert, "1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "choose"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_gets_one_line(tmp_path, write, file, change, message):
    path = write(tmp_path) / file
    if isinstance(change, dict):
        edit(path, **change)
    else:
        path.unlink() if change is None else path.write_text(change)
    refused(message, tmp_path)


def test_settings_that_do_not_suit_the_encoder(vit, bert, tmp_path):
    refused("multiple of this encoder's 4-pixel patches, not 21: use 20", vit.name, 21)
    refused("image_size must be a whole number", vit.name, 0)
    refused("did you mean two-layers", vit.name, pooling="two_layers")
    refused("dtype must be one of", vit.name, dtype="float16")
    refused("leave max_tokens out", vit.name, max_tokens=8)
    refused("leave prefix out", vit.name, prefix="query: ")
    refused("prefix must be a string", bert.name, prefix=3)
    refused("no revisions", vit.name, revision="main")
    refused("leave the image size out", bert.name, 16)
    refused("has 160 positions", bert.name, max_tokens=200)
    refused("no class token", tiny.write_resnet(tmp_path), pooling="class")
    refused("give its folder", Path(vit.name, "model.safetensors"))
    refused("a name or a folder", None)
