"""The example service, under Python's own HTTP client."""

import http.client
import json
import os
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

MODELS = Path(os.environ["PACKRT_TEST_MODELS"])
SENTENCES = ["The cat sleeps on the sofa.", "A kitten rests on a couch all day.", "Tax law."]


@contextmanager
def serving(folder, deadline_ms):
    for name in ("minilm.so", "tokenizer.json"):
        (folder / name).symlink_to(MODELS / name)
    words = [os.environ["PACKRT_TEST_SERVICE"], folder, "0", str(deadline_ms)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        address = server.stdout.readline().strip().removeprefix("http://")

        def post(path, body=None):
            connection = http.client.HTTPConnection(address, timeout=120)
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                text = response.read().decode()
            connection.close()
            return response.status, json.loads(text) if text.startswith("[") else text

        try:
            yield post
        finally:
            server.kill()


def assert_right(embeddings):
    mask, hidden = (np.load(MODELS / f"cases/minilm/three.{name}.npy") for name in ("in1", "out0"))
    expected = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    np.testing.assert_allclose(embeddings, expected, atol=1e-4)


def test_each_failure_has_its_status_and_harms_no_later_request(tmp_path):
    with serving(tmp_path, 60_000) as post:
        assert post("/embed", [])[0] == 400
        status, message = post("/embed", ["cat " * 120] * 400)
        assert status == 413 and "memory limit" in message
        (tmp_path / "minilm.so").unlink()
        assert post("/reload")[0] == 500
        assert_right(post("/embed", SENTENCES)[1])


def test_a_request_ends_at_its_deadline(tmp_path):
    with serving(tmp_path, 1) as post:
        assert post("/embed", ["cat " * 120] * 16)[0] == 504


def test_ten_times_the_load_while_the_model_is_replaced(tmp_path):
    with serving(tmp_path, 60_000) as post, ThreadPoolExecutor(200) as clients:
        start = time.monotonic()
        assert {post("/embed", SENTENCES * 8)[0] for _ in range(5)} == {200}
        gap, requests, reloads = (time.monotonic() - start) / 5 / 10, [], []
        for number in range(300):
            requests.append(clients.submit(post, "/embed", SENTENCES * 8))
            if number % 100 == 50:
                reloads.append(clients.submit(post, "/reload"))
            time.sleep(gap)
        statuses = Counter(request.result()[0] for request in requests)
        assert set(statuses) == {200, 503} and statuses[200] >= 8
        assert [reload.result()[0] for reload in reloads] == [200] * 3
        for status, embeddings in [*(x.result() for x in requests), post("/embed", SENTENCES)]:
            if status == 200:
                assert_right(embeddings[-3:])
        assert status == 200
