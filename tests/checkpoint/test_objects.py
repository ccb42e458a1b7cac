"""Object stores, on an S3 server that runs on loopback."""

import http.client
import itertools
import os
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import obstore
import pytest

import endospore as es
from endospore.launcher.head_lock import HeadLock, HeadRecord
from endospore.storage.locate import locate
from tests.checkpoint.helpers import Child, assert_same, numbered, python, wait_for
from tests.recovery.runs import Run, endospore_run

BUCKETS = itertools.count()


def request(port, method, path, body=None, headers=()):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        return response.status, response.getheaders(), response.read()
    finally:
        connection.close()


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_up():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(is_up, 60)
            yield port
        finally:
            process.kill()


class Relay(BaseHTTPRequestHandler):
    """Stands before the S3 server, notes each request, and refuses those that the test says to."""

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers.get("Range")))
        if status := self.server.refusal(len(self.server.seen)):
            headers, answer = [("Content-Length", "0")], b""
        else:
            status, headers, answer = request(self.server.target, self.command, self.path, body, self.headers)
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay


@pytest.fixture
def s3(server, monkeypatch):
    """A relay to the server, with the `url` of an empty bucket."""
    bucket = f"bucket-{next(BUCKETS)}"
    assert request(server, "PUT", f"/{bucket}")[0] == 200
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.target, relay.url, relay.seen, relay.refusal = server, f"s3://{bucket}", [], lambda number: None
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        for name in [
            name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{relay.server_port}")
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        yield relay
        relay.shutdown()


@pytest.mark.parametrize("name", ["a run/step-é", "file.safetensors"])
def test_large_states_go_up_in_parts_and_slices_come_down_by_range(s3, name, key):
    state, url = {"large": np.arange(2_400_000), **numbered(1)}, f"{s3.url}/{name}"
    es.save_async(state, url, key=key).result()
    assert sum("partNumber" in path for _, path, _ in s3.seen) == 3
    assert_same(es.load(url, key=key), state)
    s3.seen.clear()
    with es.open(url, key=key) as checkpoint:
        assert checkpoint["large"][1_500_000] == 1_500_000
    ranges = [span.removeprefix("bytes=").split("-") for _, _, span in s3.seen if span]
    assert 0 < sum(int(last) - int(first) for first, last in ranges) < 1_000_000


def test_passing_failures_are_retried(s3):
    s3.refusal = lambda number: 503 if number % 5 == 0 else None
    es.save(numbered(1), f"{s3.url}/x")
    assert_same(es.load(f"{s3.url}/x"), numbered(1))


def test_an_outage_is_outlasted_and_so_is_a_limit_on_the_rate(s3, monkeypatch):
    monkeypatch.setattr("endospore.storage.object_store._FIRST_PAUSE", timedelta(microseconds=1))
    s3.refusal = lambda number: (503, 429)[number % 2] if number <= 12 else None
    es.save(numbered(1), f"{s3.url}/x.safetensors")
    assert_same(es.load(f"{s3.url}/x.safetensors"), numbered(1))


def test_a_failed_upload_leaves_neither_an_object_nor_parts(s3):
    with pytest.raises(KeyError), locate(f"{s3.url}/x").create() as writer:
        writer.write([np.zeros(9 << 20, np.uint8)])
        raise KeyError
    assert any("uploads" in path for _, path, _ in s3.seen) and not locate(s3.url).list()
    assert b"<Upload>" not in request(s3.target, "GET", f"{s3.url.removeprefix('s3:/')}?uploads")[2]


@pytest.mark.parametrize("format", ["safetensors", "mindspore", "torch", "dcp"])
def test_parts_grow_with_the_file_to_stay_within_their_count(s3, format, monkeypatch):
    monkeypatch.setattr("endospore.storage.object_store._PART_BYTES", 1024)
    monkeypatch.setattr("endospore.storage.object_store._PARTS", 2)
    s3.refusal = lambda number: 403 if "partNumber" in s3.seen[number - 1][1] else None
    sizes, open_writer = [], obstore.open_writer
    monkeypatch.setattr(
        obstore, "open_writer", lambda *a, **k: sizes.append(k["buffer_size"]) or open_writer(*a, **k)
    )
    with pytest.raises(es.StorageError):
        es.save({"x": np.zeros(100_000, np.uint8)}, f"{s3.url}/x", format=format)
    assert 50_000 < sizes[0] < 52_000


def test_losing_the_store_at_each_request_leaves_the_old_or_the_new(s3):
    url, seen = f"{s3.url}/x", []
    for cut in itertools.count(1):
        es.save(numbered(1), url)
        assert len(locate(url).list()) == 2
        s3.seen.clear()
        s3.refusal = lambda number, cut=cut: 403 if number >= cut else None
        try:
            es.save(numbered(2), url)
            allowed = {2}
        except es.StorageError:
            allowed = {1, 2}
        s3.refusal, finished = lambda number: None, len(s3.seen) < cut
        seen.append((state := es.load(url))["n"])
        assert seen[-1] in allowed
        assert_same(state, numbered(seen[-1]))
        (locate(url) / ".endospore.lock").delete()  # instead of waiting for it to expire
        if finished:
            break
    assert seen == sorted(seen) and set(seen) == {1, 2}


def test_a_series_prunes_skips_damage_and_has_one_writer(s3, monkeypatch):
    monkeypatch.setattr("endospore.storage.lease.LEASE_S", 5.0)
    with es.Checkpoints(f"{s3.url}/run", keep=2) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(numbered(step), step)
        with pytest.raises(es.LockedError, match=f"process {os.getpid()}"):
            es.Checkpoints(f"{s3.url}/run").save(numbered(9), 9)
    assert locate(f"{s3.url}/run").list() == ["step-2", "step-3"]
    store, shard = obstore.store.from_url(s3.url), f"run/step-3/{locate(f'{s3.url}/run/step-3').list()[1]}"
    obstore.put(store, shard, bytes(obstore.get(store, shard).bytes())[:-1] + b"\xff")
    assert checkpoints.resume(numbered(0)).step == 2


def test_the_lock_of_a_dead_writer_is_taken_over(s3, monkeypatch):
    script = (
        "import os, sys, endospore as es; (c := es.Checkpoints(sys.argv[1])).lock(); os.kill(os.getpid(), 9)"
    )
    assert python(script, s3.url).returncode == -9
    monkeypatch.setattr("endospore.storage.lease.LEASE_S", 1e6)  # a neighbour's death is seen at once
    (silent := es.Checkpoints(s3.url)).lock()
    monkeypatch.setattr("endospore.storage.lease.LEASE_S", 0.5)  # anyone else's, when renewals stop
    with es.Checkpoints(s3.url) as successor:
        successor.save(numbered(1), 1)
        with pytest.raises(es.LockedError, match="no longer holds"):
            silent.save(numbered(2), 2)


def test_mistakes_are_explained(s3):
    with pytest.raises(es.CheckpointNotFoundError):
        es.load(f"{s3.url}/absent")
    with pytest.raises(es.StorageError, match="NoSuchBucket"):
        es.save({}, "s3://no-such-bucket/x")
    with pytest.raises(es.UsageError, match="begin with s3"):
        es.load("ftp://127.0.0.1/x")

    def forked():
        with pytest.raises(es.StorageError, match="spawn"):
            es.load(f"{s3.url}/absent")

    Child(forked).result()
    script = "import sys, endospore as es; sys.modules['obstore'] = None; es.load(sys.argv[1])"
    assert "pip install 'endospore[obstore]'" in python(script, s3.url).stderr


@pytest.mark.thorough
def test_a_killed_launchers_snapshot_goes_to_the_store(s3, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import sys, time, torch, endospore as es\n"
        "job = es.Job(sys.argv[2], recovery=es.RecoveryConfig(snapshot_every=1))\n"
        "job.protect(model=(model := torch.nn.Linear(1, 1)))\n"
        "for step in job.steps(range(5)):\n"
        "    with step:\n"
        "        print('step', step.number)\n"
        "        time.sleep(600 * (step.number == int(sys.argv[3])) + 0.2)\n"
    )
    with Run(tmp_path, endospore_run(1), f"{s3.url}/run", 4, script=script) as killed:
        wait_for(lambda: "step 4" in killed.output, 120)
    again = Run(tmp_path, endospore_run(1), f"{s3.url}/run", 0, script=script).finish()
    assert "Step 3 is saved" in killed.output and "resumed from the checkpoint of step 3" in again.output


def test_of_two_launchers_that_read_the_same_record_one_takes_over(s3):
    old, first, second = (HeadLock(f"{s3.url}/run", "name") for _ in range(3))
    old.write(record := HeadRecord(0, "old", ("host", 1), 1, []))
    assert first.read() == second.read() == record
    second.check = lambda: None  # Both have looked before either writes.
    first.write(won := HeadRecord(1, "first", ("host", 2), 1, []))
    for late in (second, old):
        with pytest.raises(es.LockedError):
            late.write(HeadRecord(1, "late", ("host", 3), 1, []))
    assert old.read() == won
