"""Workers overwrite a status line and any of their messages will do."""

import threading


class StatusBar:
    def __init__(self):
        self.text = "idle"


def sync_folder(folder, status):
    status.text = f"synced {folder}"  # race


def test_last_writer_wins_status():
    status = StatusBar()
    workers = [threading.Thread(target=sync_folder, args=(folder, status)) for folder in ("inbox", "drafts")]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert status.text in ("synced inbox", "synced drafts")
