"""Print, as JSON, what forked workers get from the server at `sys.argv[1]`, for each state of the parent's client.

It is a program because the test process has other gRPC connections open.
"""

import json
import multiprocessing
import pickle
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from sentkit_client import Client, ClientError

client, is_stopped = Client(sys.argv[1]), threading.Event()


def classify_in_worker() -> list[str]:
    """Return the release or the error for the inherited client, a pickled copy and a new client."""
    outcomes = []
    for worker_client in (client, pickle.loads(pickle.dumps(client)), Client(client.url)):
        try:
            with worker_client:
                outcomes.append(worker_client.classify("a").release)
        except ClientError as error:
            outcomes.append(str(error))
    return outcomes


def classify_until_stopped() -> None:
    while not is_stopped.is_set():
        client.classify("a")


def fork_worker() -> list[str]:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(classify_in_worker).get(60)


report = {"before the first call": fork_worker()}
client.classify("a")
report["while connected"] = fork_worker()
with (
    socket.create_server(("127.0.0.1", 0)) as listener,
    ThreadPoolExecutor() as executor,
    Client(f"127.0.0.1:{listener.getsockname()[1]}") as stalled_client,
):
    executor.submit(stalled_client.ready)
    with listener.accept()[0]:
        report["during a call"] = fork_worker()
with (
    socket.create_server(("127.0.0.1", 0)) as listener,
    Client([client.url, f"127.0.0.1:{listener.getsockname()[1]}"]) as probing_client,
):
    while not any(replica.probe for replica in probing_client._connection.dispatcher.pool.replicas.values()):
        probing_client.classify("a")
    report["during a probe"] = fork_worker()
with ThreadPoolExecutor(8) as executor:
    futures = [executor.submit(classify_until_stopped) for _ in range(8)]
    try:
        report["under load"] = [outcome for _ in range(3) for outcome in fork_worker()]
    finally:
        is_stopped.set()
for future in futures:
    future.result()
parent_release = client.classify("a").release
client.close()
print(json.dumps(report | {"parent": parent_release, "after close": fork_worker()}))
