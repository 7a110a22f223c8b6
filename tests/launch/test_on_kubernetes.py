"""A real API server with KubeRay's CRDs. No operator runs, so the test writes the RayJob's status."""

import base64
import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from launching import (
    OWN_ENV,
    TINY,
    assert_online,
    free_port,
    isolate,
    launch,
    log_in,
    moto,
    pod_variables,
    ray_head,
    require,
    require_tools,
    serving,
    text_below,
    write_own_env,
)
from running import PATIENCE_S, summary_of, wait_until
from wandb_server import KEY, wandb_server

pytestmark = pytest.mark.slow
ARGUMENTS = ["--yes", "--detach", "cluster=kubernetes", "launch.image=rlpipe:1", "launch.bucket=results"]


@pytest.fixture(autouse=True)
def _api_server(monkeypatch):
    isolate(monkeypatch)
    require_tools("etcd", "kube-apiserver", "kubectl", "openssl")
    require(os.environ.get("KUBERAY_CRDS"), "needs KubeRay's CRDs")
    write_own_env()
    home, store, port = Path.home(), free_port(), free_port()
    subprocess.run(["openssl", "genrsa", "-out", home / "accounts.key"], check=True)
    (home / "tokens.csv").write_text("admin,admin,1,system:masters\n")
    url = f"http://127.0.0.1:{store}"
    etcd = ["etcd", f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
    api = f"""kube-apiserver --etcd-servers={url} --secure-port={port} --cert-dir=certs --token-auth-file=tokens.csv
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
        --service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24""".split()
    monkeypatch.setenv("KUBECONFIG", str(home / "kubeconfig"))
    kubectl("config", "set-cluster", "test", f"--server=https://127.0.0.1:{port}", "--insecure-skip-tls-verify")
    kubectl("config", "set-credentials", "test", "--token=admin")
    kubectl("config", "set-context", "test", "--cluster=test", "--user=test")
    kubectl("config", "use-context", "test")
    with serving(etcd, store), serving(api, port), moto(monkeypatch):
        wait_until(lambda: subprocess.run(["kubectl", "get", "namespace", "default"]).returncode == 0)
        yield


def kubectl(*words, stdin=None):
    return subprocess.run(["kubectl", *words], input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


def get(kind, name):
    return json.loads(kubectl("get", kind, name, "-o=json"))


@pytest.fixture
def wandb():
    with wandb_server() as server:
        yield server


def test_the_server_accepts_the_rayjob_and_its_entrypoint_trains(wandb, monkeypatch, tmp_path_factory):
    assert "Install the KubeRay operator" in launch(*ARGUMENTS, status=2)
    kubectl("apply", "--server-side", "-f", os.environ["KUBERAY_CRDS"])
    wait_until(lambda: "rayjobs" in kubectl("api-resources", "--api-group=ray.io"))
    assert "launch.namespace" in launch(*ARGUMENTS, "launch.namespace=absent", status=2)

    launch(*ARGUMENTS, "--out=large", "launch.name=large", "cluster.num_env_runners=200", "cluster.num_learners=4")
    spec = get("rayjob", "large")["spec"]
    cluster = spec["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert [group["maxReplicas"] for group in cluster["workerGroupSpecs"]] == [4, 41]
    # The CRD checks a pod's shape only, so each is offered as a real pod too, under the strictest standard.
    kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
    kubectl("create", "serviceaccount", "default")
    templates = [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    context = cluster["autoscalerOptions"]["securityContext"]  # KubeRay adds this container to the head
    templates[0]["spec"]["containers"].append({"name": "autoscaler", "image": "rlpipe:1", "securityContext": context})
    for template in (*templates, spec["submitterPodTemplate"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": template["spec"]}
        kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(pod))

    log_in(wandb, "self-hosted", monkeypatch)
    printed = launch(*ARGUMENTS, "--out=out", "launch.name=small", *OWN_ENV, *TINY, "logger.videos=false")
    assert KEY not in printed + text_below("out") + kubectl("get", "rayjob,configmap,secret", "-o=json")
    assert "job: pending" in launch("status", "out")

    # What the head pod would do, from what the server holds.
    (mount := Path.home() / "mount").mkdir()
    files = get("configmap", "small")
    (mount / "rlpipe-job.json").write_text(files["data"]["rlpipe-job.json"])
    (mount / "code.zip").write_bytes(base64.b64decode(files["binaryData"]["code.zip"]))
    entrypoint = shlex.split(get("rayjob", "small")["spec"]["entrypoint"].replace(" /rlpipe/", f" {mount}/"))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "token")
    secret = {name: base64.b64decode(value).decode() for name, value in get("secret", "small-wandb")["data"].items()}
    env = pod_variables(get("rayjob", "small"), {"small-wandb": secret})
    with ray_head("token", env=env | {"HOME": str(tmp_path_factory.mktemp("head"))}) as port:
        submit = ["ray", "job", "submit", f"--address=http://127.0.0.1:{port}", "--", *entrypoint]
        subprocess.run(submit, cwd=mount, check=True, timeout=PATIENCE_S)
    status = {"status": {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"}}
    kubectl("patch", "rayjob", "small", "--subresource=status", "--type=merge", "-p", json.dumps(status))
    assert "job: finished" in launch("status", "out")

    launch("down", "out")
    assert kubectl("get", "rayjob,configmap,secret", "-o=name").split() == ["rayjob.ray.io/large", "configmap/large"]
    launch("fetch", "out")
    assert summary_of("out/results")["status"] == "finished"
    assert_online(wandb, "self-hosted", "out/results")
