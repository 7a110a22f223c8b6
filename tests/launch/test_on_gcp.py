"""Ray's cluster launcher and Google's own client, whose requests are answered here and never sent."""

import importlib.util
import json
import re
import sys
from pathlib import Path
from urllib.parse import unquote_plus

import pytest
import yaml
from launching import isolate, require, stand_in_for_ssh

from rlpipe.cli.commands.launch import main
from rlpipe.launch import gcp, lifecycle
from rlpipe.launch.plan import Plan
from rlpipe.launch.shell import Shell

pytestmark = pytest.mark.slow


class Project:
    def __init__(self):
        self.machines, self.changes = {}, []

    def answer(self, request):
        url, body = unquote_plus(request.uri), json.loads(request.body or "{}")
        name = re.search(r"/(?:instances|serviceAccounts)/?([^/?:]*)|$", url)[1]
        if request.method != "GET":
            self.changes.append((request.methodId, name))
        match request.methodId.removeprefix("compute.instances."):
            case "list":
                wanted = dict(re.findall(r"\(labels\.([\w-]+) = ([\w-]+)\)", url)).items()
                return {"items": [one for one in self.machines.values() if wanted <= one["labels"].items()]}
            case "get":
                return self.machines[name]
            case "insert":
                network = [{"networkIP": "127.0.0.1", "accessConfigs": [{"natIP": "127.0.0.1"}]}]
                added = {"status": "RUNNING", "labelFingerprint": "", "networkInterfaces": network}
                self.machines[body["name"]] = body | added
            case "setLabels":
                self.machines[name]["labels"] = body["labels"]
            case "delete":
                del self.machines[name]
        return {"name": "operation", "status": "DONE"}


def test_the_key_is_on_the_machines_alone_and_the_head_ends_them_all(monkeypatch):
    require(importlib.util.find_spec("googleapiclient"), "needs google-api-python-client")
    isolate(monkeypatch)
    stand_in_for_ssh(monkeypatch)
    from google.auth.credentials import AnonymousCredentials
    from ray.autoscaler.sdk import create_or_update_cluster

    project, run = Project(), Shell.run
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("google.auth.default", lambda **_: (AnonymousCredentials(), "ours"))
    monkeypatch.setattr("googleapiclient.http.HttpRequest.execute", lambda request, **_: project.answer(request))
    monkeypatch.setattr(gcp, "_DELETE_S", 0)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "f00d" * 16)
    monkeypatch.setattr(
        Shell,
        "run",
        lambda shell, words: (
            create_or_update_cluster(words[2], no_config_cache=True) if words[1] == "up" else run(shell, words)
        ),
    )
    main(["--dry-run", "--out=out", "cluster=gcp", "launch.project=ours", "launch.name=trial-1", "logger=none"])
    target = lifecycle.open_target(Plan.load(Path("out")), Path("out"))
    for step in target.up():
        if step.words[0] == "ssh-keygen" or step.words[1] == "up":
            step.action()

    assert {method for method, _ in project.changes} == {"compute.instances.insert", "compute.instances.setLabels"}
    (head,) = project.machines.values()
    metadata = {item["key"]: item["value"] for item in head["metadata"]["items"]}
    assert metadata["ssh-keys"] == f"ubuntu:{Path('out/ssh-key.pub').read_text().strip()}"
    assert metadata["block-project-ssh-keys"] == "TRUE"
    on_the_head = yaml.safe_load((Path.home() / "sent-ray_bootstrap_config.yaml").read_text())
    assert on_the_head["provider"]["type"] == "gcp"
    assert on_the_head["available_node_types"]["runners"]["node_config"]["metadata"] == head["metadata"]

    for name, cluster in (("worker", "trial-1"), ("a-strangers", "trial-10")):
        project.machines[name] = {"name": name, "labels": {"ray-cluster-name": cluster, "ray-node-type": "worker"}}
    project.changes.clear()
    target.end_from_within()
    assert project.changes == [
        ("compute.instances.delete", "worker"),
        ("compute.instances.delete", head["name"]),
        ("iam.projects.serviceAccounts.disable", "trial-1-work@ours.iam.gserviceaccount.com"),
        ("iam.projects.serviceAccounts.disable", "trial-1-head@ours.iam.gserviceaccount.com"),
    ]
