"""The files in examples/kubernetes, read as the controllers would, with real launchers for their pods.

A pod has its own network, mount and process namespaces, a new address each time, and its launcher as
process 1. A hosts file stands in for DNS. It has one worker, for want of GPUs.
"""

import contextlib
import os
import signal
from pathlib import Path

import pytest
import yaml

import endospore as es
from endospore.launcher.launch_config import LaunchConfig
from tests.docs.pages import ROOT
from tests.recovery.network import Network
from tests.recovery.runs import EACH_STEP, SCRIPT, Run, held, wait_for

INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
JOB_NAME = "batch.kubernetes.io/job-name"
SECRETS = {("endospore", "token"): "as the manual has it made"}
pytestmark = pytest.mark.timeout(900)


def read(name):
    return yaml.safe_load_all((ROOT / "examples" / "kubernetes" / name).read_text())


def indexed_job():
    """Returns the Job's name and its spec."""
    service, job = read("job.yaml")
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    assert service["spec"]["clusterIP"] == "None" and service["spec"]["selector"] == {JOB_NAME: name}
    assert service["metadata"]["name"] == pod["subdomain"]
    return name, job["spec"]


def trainer_job():
    """The Job that Trainer's torch plugin and JobSet make of the runtime and the TrainJob."""
    runtime, job = read("trainer.yaml")
    name, trainer = job["metadata"]["name"], job["spec"]["trainer"]
    assert job["spec"]["runtimeRef"]["name"] == runtime["metadata"]["name"]
    assert "torch" in runtime["spec"]["mlPolicy"]
    (replicated,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    spec = replicated["template"]["spec"] | dict.fromkeys(("completions", "parallelism"), trainer["numNodes"])
    (container,) = spec["template"]["spec"]["containers"]
    assert replicated["name"] == container["name"] == "node"
    spec["template"]["spec"]["subdomain"], container["args"] = name, trainer["args"]
    container["env"] += [
        {"name": "PET_NNODES", "value": str(trainer["numNodes"])},
        {"name": "PET_NPROC_PER_NODE", "value": "auto"},
        {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": INDEX}}},
        {"name": "PET_MASTER_ADDR", "value": f"{name}-node-0-0.{name}"},
        {"name": "PET_MASTER_PORT", "value": "29500"},
    ]
    return f"{name}-node-0", spec


class Job(contextlib.ExitStack):
    def __init__(self, example, volume):
        super().__init__()
        self.name, self.spec = example()
        self.pod = self.spec["template"]["spec"]
        (self.container,) = self.pod["containers"]
        self.indexes = range(self.spec["completions"])
        self._volume, self._network = volume, self.enter_context(Network())
        self._addresses = {}
        (volume / "train.py").symlink_to(SCRIPT)
        self.publish()

    def start(self, index, *arguments, faults=()):
        """DNS does not know of the pod until `publish`."""
        host = self._network.add_host()
        self._addresses[index] = address = f"10.0.0.{host}"
        fields = {INDEX: index, f"metadata.labels['{JOB_NAME}']": self.name, "status.podIP": address}

        def value(entry):
            match entry.get("valueFrom"):
                case {"fieldRef": {"fieldPath": path}}:
                    return fields[path]
                case {"secretKeyRef": {"name": name, "key": key}}:
                    return SECRETS[name, key]
            return entry["value"]

        variables = {entry["name"]: value(entry) for entry in self.container["env"]}
        assert variables["PET_NPROC_PER_NODE"] in ("gpu", "auto")
        variables |= {"PET_NPROC_PER_NODE": 1}
        inside = [
            *self._network.on(host),
            *("--unset=ENDOSPORE_TOKEN", f"--chdir={self._volume}"),
            *(f"{name}={text}" for name, text in variables.items()),
            *("unshare", "--pid", "--mount-proc", "--kill-child"),
            *("sh", "-c", 'mount --bind hosts /etc/hosts && exec "$@"', "sh"),
        ]
        *command, script = *self.container["command"], *self.container["args"]
        return self.enter_context(
            Run(
                self._volume,
                ["-m", *command],
                *arguments,
                faults=faults,
                script=script,
                cold=True,
                inside=inside,
            )
        )

    def start_all(self, *arguments, **options):
        pods = [self.start(index, *arguments, **options) for index in self.indexes]
        self.publish()
        return pods

    def publish(self):
        lines = (
            f"{at} {self.name}-{index}.{self.pod['subdomain']}\n" for index, at in self._addresses.items()
        )
        (self._volume / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def action_on(self, status):
        rules = self.spec["podFailurePolicy"]["rules"]
        return next(
            (r["action"] for r in rules if status in r.get("onExitCodes", {}).get("values", ())), "Count"
        )


@pytest.fixture(params=[indexed_job, trainer_job])
def job(request, tmp_path):
    with Job(request.param, tmp_path) as made:
        yield made


def signal_pod(pod, number):
    pid = pod.process.pid
    os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), number)


def test_a_pod_has_gpus_shared_memory_a_shared_working_directory_and_time_to_save(job):
    volumes = {volume["name"]: volume for volume in job.pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in job.container["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert "persistentVolumeClaim" in mounted[job.container["workingDir"]]
    assert job.container["resources"]["limits"]["nvidia.com/gpu"] > 0
    assert job.pod["terminationGracePeriodSeconds"] > LaunchConfig.grace_s
    assert (job.spec["completionMode"], job.pod["restartPolicy"]) == ("Indexed", "Never")
    assert job.spec["parallelism"] == len(job.indexes) and job.spec["backoffLimitPerIndex"] > 0


def test_pods_return_with_their_index_at_new_addresses_and_the_others_keep_their_workers(
    job, tmp_path, clean
):
    """The last one joins through a pod 0 that is no longer the head."""
    layout, victims = ["--layout=fsdp"] * (job.name == "train"), [1, 0, 2]
    faults = [f"{index}:backward:{3 * number}:hold" for number, index in enumerate(victims, 1)]
    pods = job.start_all(*layout, EACH_STEP, faults=faults)
    for number, index in enumerate(victims):
        with held(tmp_path, number):
            signal_pod(pods[index], signal.SIGKILL)
            pods[index].process.wait(30)
            assert job.action_on(128 + signal.SIGKILL) == "Count"
            pods[index] = job.start(index, *layout, EACH_STEP, faults=faults)
            if index == 0:  # It listens though its name still leads to the pod before it.
                sockets = Path(f"/proc/{pods[0].process.pid}/net/tcp")
                wait_for(lambda: f"0A:{29500:04X} 00000000:0000 0A" in sockets.read_text())  # noqa: B023
            job.publish()
    assert [pod.finish().digests() for pod in pods][-1] == clean(3, *layout)
    assert [entry["rank"] for entry in pods[0].trace("start")[3:]] == victims
    assert [step for _, step in pods[0].recoveries()] == [2, 5, 8] and pods[0].events("new-head")


def test_an_evicted_pod_has_the_run_save_and_new_pods_resume_it(job, tmp_path, clean):
    pods = job.start_all("--save-every=99", faults=["0:backward:3:hold"])
    with held(tmp_path, 0):
        signal_pod(pods[1], signal.SIGTERM)
        wait_for(lambda: pods[0].events("stop"))
    assert all(pod.finish(75) for pod in pods) and job.action_on(75) == "Ignore"
    (saved,) = es.Checkpoints(tmp_path / "run").steps()
    pods = [pod.finish() for pod in job.start_all("--save-every=99")]
    assert pods[0].digests() == clean(3) and [event["step"] for event in pods[0].events("restored")] == [
        saved
    ]


def test_an_error_in_the_script_fails_the_job(job):
    assert all(pod.finish(1) for pod in job.start_all(faults=["1:forward:2:bug"]))
    assert job.action_on(1) == "FailJob"
