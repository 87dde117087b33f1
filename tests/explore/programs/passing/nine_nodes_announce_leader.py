"""Nine nodes record the leader's address before the name that makes it visible."""

import threading


class Cluster:
    def __init__(self):
        self.leader = None
        self.addresses = {}

    def announce(self, name, address):
        self.addresses[name] = address
        self.leader = name

    def describe(self):
        leader = self.leader
        if leader is None:
            return "electing"
        return f"{leader} at {self.addresses.get(leader)}"


def test_nine_nodes_announce_leader():
    cluster = Cluster()
    seen = []
    threads = [threading.Thread(target=cluster.announce, args=("n4", "rack 2")) for _ in range(9)]
    threads.append(threading.Thread(target=lambda: seen.append(cluster.describe())))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen in (["electing"], ["n4 at rack 2"])
