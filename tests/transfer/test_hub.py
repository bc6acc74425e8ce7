"""Downloads from a fake Hugging Face Hub on loopback."""

import hashlib
import http.server
import threading
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants

from tests.cli.commands import printed, train
from tests.transfer.backbones import save_backbone

COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder, asked = save_backbone(tmp_path / "served", max_shard_size="50KB"), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "/resolve/" not in self.path:
                return self.send_error(404)
            asked.append(self.path)
            _, _, name, _, revision, file = self.path.split("/", 5)
            missing = not (folder / file).exists() or (name == "pickled" and "safetensors" in file)
            status, code = {"gated": (401, "GatedRepo"), "mistyped": (404, "RepoNotFound")}.get(name, (200, ""))
            if status == 200 and revision not in ("main", "v1", COMMIT):
                status, code = 404, "RevisionNotFound"
            elif status == 200 and missing:
                status, code = 404, "EntryNotFound"
            body = (folder / file).read_bytes() if status == 200 else b""
            self.send_response(status)
            headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "Content-Length": len(body)}
            for key, value in (headers | {"ETag": hashlib.sha256(body).hexdigest()}).items():
                self.send_header(key, value)
            self.end_headers()
            sent = 0 if self.command == "HEAD" else 100 if name == "cut" and file.startswith("model-") else None
            return self.wfile.write(body[:sent])

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda _: None)
        server.asked = asked
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["owner/model", "owner/model@v1", "hf-hub:owner/model"])
def test_a_run_records_the_commit_and_then_needs_no_network(name, hub, photos):
    assert train(photos, "--weights", name, "--run-dir", "run") == 0
    assert yaml.safe_load(Path("run/config.yaml").read_text())["weights"] == f"{name.partition('@')[0]}@{COMMIT}"
    assert all(path.endswith((".json", ".safetensors")) for path in hub.asked)
    hub.asked.clear()
    assert train("--config", "run/config.yaml", "--run-dir", "again") == 0
    assert "already finished" in printed("train", photos, "--weights", name, "--run-dir", "run", "--resume")
    assert not hub.asked


@pytest.mark.parametrize(
    ("name", "cause", "way_out"),
    [
        ("owner/gated", "is gated", "hf auth login"),
        ("owner/mistyped", "neither a folder here nor a model", "check the spelling"),
        ("owner/model@v2", "names a revision", "what follows the @"),
        ("owner/pickled", "has no safetensors weights", "convert a copy"),
        ("owner/cut", "did not download completely", "run the command again"),
        ("owner/away", "cannot be reached", "--weights none"),
    ],
)
def test_a_failed_download_gets_one_line_with_the_cause_and_the_way_out(name, cause, way_out, hub, photos, capsys):
    if name == "owner/away":
        hub.shutdown()
        hub.server_close()
    capsys.readouterr()
    assert train(photos, "--weights", name, "--run-dir", "run") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert way_out in line
