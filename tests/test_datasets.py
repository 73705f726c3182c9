"""The examples' data loader, on small IDX files and a loopback server."""

import contextlib
import gzip
import http.server
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from examples import datasets

IMAGES = torch.arange(0, 256, 5, dtype=torch.uint8)[-24:].reshape(4, 2, 3)
LABELS = torch.tensor([3, 1, 4, 9], dtype=torch.uint8)
TRAIN_IMAGES = "train-images-idx3-ubyte"


def idx(values):
    return struct.pack(f">HBB{values.dim()}I", 0, 8, values.dim(), *values.shape) + values.numpy().tobytes()


FILES = {
    TRAIN_IMAGES: idx(IMAGES),
    "train-labels-idx1-ubyte": idx(LABELS),
    "t10k-images-idx3-ubyte": idx(IMAGES[:2]),
    "t10k-labels-idx1-ubyte": idx(LABELS[:2]),
}
GZIPPED = {f"{name}.gz": gzip.compress(content) for name, content in FILES.items()}


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)


def assert_is_the_sample(splits):
    for split, count in zip(splits, (4, 2), strict=True):
        torch.testing.assert_close(split.tensors, (IMAGES[:count, None] / 255, LABELS[:count].long()))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requests.append(name)
        self.server.before_reply()
        if name not in self.server.files:
            self.send_error(404)
            return
        with contextlib.suppress(ConnectionError):  # The client may have timed out.
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.server.files[name])

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Stands in for every download location, so that no test reaches the network."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.before_reply = dict(GZIPPED), [], lambda: None
        monkeypatch.setattr(datasets, "URLS", dict.fromkeys(datasets.URLS, f"http://127.0.0.1:{server.server_port}/"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_digits_have_one_split_whatever_the_global_seed():
    torch.manual_seed(1)
    train, test = datasets.load("digits")
    torch.manual_seed(2)
    torch.testing.assert_close(datasets.load("digits")[1].tensors, test.tensors)
    images, labels = train.tensors
    assert (images.shape, len(test)) == ((1438, 1, 8, 8), 359)
    assert (images.dtype, images.min(), images.max(), labels.dtype) == (torch.float32, 0, 1, torch.int64)


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(ValueError, match=r"'cifar'.*digits, mnist, fashion-mnist"):
        datasets.load("cifar")


@pytest.mark.parametrize("files", [FILES, GZIPPED], ids=["plain", "gzipped"])
def test_a_full_folder_needs_no_download(tmp_path, server, files):
    write(tmp_path, files)
    assert_is_the_sample(datasets.load("mnist", tmp_path))
    assert server.requests == []


def test_only_missing_files_are_downloaded(tmp_path, server):
    write(tmp_path, {name: content for name, content in FILES.items() if name != TRAIN_IMAGES})
    assert_is_the_sample(datasets.load("mnist", str(tmp_path)))
    assert server.requests == [f"{TRAIN_IMAGES}.gz"]


def test_the_default_folder_is_debians_if_present_and_else_under_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "DEBIAN_FASHION_MNIST", tmp_path / "debian")
    assert_is_the_sample(datasets.load("fashion-mnist"))
    (tmp_path / "data/fashion-mnist").rename(tmp_path / "debian")
    assert_is_the_sample(datasets.load("fashion-mnist"))
    assert_is_the_sample(datasets.load("mnist"))
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["mnist"]


def test_workers_can_download_at_once(tmp_path, server):
    all_asking = threading.Barrier(3, timeout=20)

    def hold_the_first_file():
        if server.requests[-1] == f"{TRAIN_IMAGES}.gz":
            all_asking.wait()

    server.before_reply = hold_the_first_file
    with ThreadPoolExecutor(3) as pool:
        for splits in pool.map(datasets.load, ["mnist"] * 3, [tmp_path] * 3):
            assert_is_the_sample(splits)
    assert {path.name for path in tmp_path.iterdir()} == set(GZIPPED)


@pytest.mark.parametrize(
    ("served", "cause"),
    [(None, "404"), (GZIPPED[f"{TRAIN_IMAGES}.gz"][:-9], "truncated"), (b"<html>Please sign in</html>", "header")],
    ids=["missing", "cut short", "not IDX"],
)
def test_a_failed_download_names_the_cause_and_leaves_no_file(tmp_path, server, served, cause):
    server.files = {} if served is None else {f"{TRAIN_IMAGES}.gz": served}
    with pytest.raises(datasets.DatasetError, match=rf"Could not download .*\.gz: .*{cause}.*--data-dir"):
        datasets.load("mnist", tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_stalled_download_times_out(tmp_path, server, monkeypatch):
    monkeypatch.setattr(datasets, "DOWNLOAD_TIMEOUT_SECONDS", 0.1)
    released = threading.Event()
    server.before_reply = lambda: released.wait(20)
    with pytest.raises(datasets.DatasetError, match="timed out"):
        datasets.load("mnist", tmp_path)
    released.set()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "lacks the header"),
        (idx(LABELS), "lacks the header"),
        (idx(IMAGES)[:-1], "promises 24 values, but 23 follow"),
        (gzip.compress(idx(IMAGES))[:-9], "gzip stream is truncated"),
        (idx(IMAGES[:3]), "3 images, but .* 4 labels"),
    ],
    ids=["empty", "labels for images", "truncated", "truncated gzip", "unequal lengths"],
)
def test_a_damaged_file_is_named_with_the_remedy(tmp_path, content, cause):
    write(tmp_path, FILES | {TRAIN_IMAGES: content})
    with pytest.raises(datasets.DatasetError, match=f"{TRAIN_IMAGES} .*{cause}.*Delete"):
        datasets.load("mnist", tmp_path)
