"""`vramp explain` as a command: public reports if they are at hand, and the page in a browser."""

import json
import os
import pickle
import shutil

import pytest

from tests.helpers import GIB, ROOT, VRAMP, output_of, run

SHARED = ROOT.parent / "shared"
CASES = SHARED / "reports/cases.jsonl"
HOSTILE = "</script><img src=x onerror=document.title='broken'>\x1b[2J/* script */.py"
ERROR = (
    "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 16.00 GiB total capacity; 14.00 GiB "
    "already allocated; 512.00 MiB free; 14.50 GiB reserved in total by PyTorch)"
)
# A recording's start, with its Process record; an Alloc of 100 bytes; and End.
HEADER, ALLOCATION, END = b"\x89VRAMP\r\n\x01\x08\x07\x00", b"\x00\x02\x64\x00", b"\x09"


def explain(*arguments, **options):
    return json.loads(output_of(*VRAMP, "explain", *arguments, "--json", **options))


@pytest.mark.skipif(not CASES.exists(), reason="the public reports are not beside this checkout")
def test_public_reports():
    for case in map(json.loads, CASES.read_text().splitlines()):
        (failure,) = explain("-", input=case["text"])["failures"]
        derived = {"outside_allocator"} - case["bytes"].keys()
        figures = {name: size for name, size in failure["bytes"].items() if name not in derived}
        assert (failure["kind"], figures) == (case["kind"], case["bytes"]), case["text"]
        assert failure["cause"] == case["cause"] or not case["clear"], case["text"]


@pytest.mark.skipif(not SHARED.exists(), reason="the public snapshots are not beside this checkout")
@pytest.mark.parametrize(
    ("version", "reserved", "allocated"),
    [
        ("2.0", 11844714496, 11840159744),
        ("2.4", 17133731840, 16397578240),
        ("2.11", 14180941824, 1377753600),
    ],
)
def test_public_snapshots(version, reserved, allocated):
    (device,) = explain(SHARED / f"snapshots/torch-{version}.pickle")["devices"]
    assert (device["reserved_bytes"], device["allocated_bytes"]) == (reserved, allocated)
    assert device["leaks"] == []


@pytest.fixture
def snapshot(tmp_path):
    """Fifty steps, each with a large temporary and a small leak, in a file with a hostile name."""
    main = {"filename": "train.py", "name": "main", "line": 1}
    trace = []
    for step in range(50):
        for action, address, size, line in [
            ("alloc", 0, GIB, 10),
            ("alloc", GIB * (step + 1), GIB // 100, 20),
            ("free_completed", 0, GIB, 10),
        ]:
            frames = [{"filename": HOSTILE, "name": "step", "line": line}, main]
            trace.append({"action": action, "addr": address, "size": size, "frames": frames})
    segment = {"total_size": 2 * GIB, "allocated_size": GIB // 2, "blocks": []}
    path = tmp_path / "snap shot.pickle"
    path.write_bytes(pickle.dumps({"segments": [segment], "device_traces": [trace]}))
    return path


def test_several_ranks_are_listed_and_names_cannot_steer_the_terminal(snapshot):
    text = output_of(*VRAMP, "explain", *[snapshot] * 4)
    assert text.count("512.00 MiB  " + str(snapshot)) == 4
    assert text.count("Live memory peaked") <= 2
    assert "\x1b" not in text


def test_a_page_never_replaces_an_input(snapshot):
    before = snapshot.read_bytes()
    result = run(*VRAMP, "explain", "--html", snapshot, snapshot)
    assert (result.returncode, snapshot.read_bytes()) == (2, before)


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"\x80\x04}\x94(", "cut off")])
def test_bad_input_is_named_with_status_2(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    result = run(*VRAMP, "explain", tmp_path / "file")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == f"vramp: {tmp_path / 'file'}: the file is {cause}\n"


def test_bad_files_in_a_folder_are_named_and_hide_nothing(snapshot, tmp_path):
    bad = {"a.vramp": b"", "b.vramp": HEADER[:4], "config.pkl": pickle.dumps({"rate": 0.1})}
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    result = run(*VRAMP, "explain", tmp_path)
    assert (result.returncode, "Live memory peaked" in result.stdout) == (0, True)
    for name in bad:
        assert f"vramp: {tmp_path / name}: " in result.stderr
        assert f"{tmp_path / name} is left out" in result.stdout
    report = explain(tmp_path)
    assert [device["file"] for device in report["devices"]] == [str(snapshot)]
    assert [each["file"] for each in report["unreadable_files"]] == [str(tmp_path / n) for n in bad]

    named = run(*VRAMP, "explain", tmp_path / "a.vramp", snapshot)
    assert (named.returncode, "Live memory peaked" in named.stdout) == (2, True)
    snapshot.unlink()
    nothing = run(*VRAMP, "explain", tmp_path)
    assert (nothing.returncode, nothing.stdout) == (2, "")


def test_no_gpu_memory_is_claimed_only_of_whole_recordings(tmp_path):
    (tmp_path / "whole.vramp").write_bytes(HEADER + END)
    assert output_of(*VRAMP, "explain", tmp_path) == "No GPU memory was in use."
    other = tmp_path / "other.vramp"
    for content, words in [(b"", "is left out"), (HEADER, "stops early")]:
        other.write_bytes(content)
        text = output_of(*VRAMP, "explain", tmp_path)
        assert f"{other} {words}" in text
        assert "No GPU memory was in use" not in text
    report = explain(tmp_path)
    assert (report["cut_off_files"], "unknown" in report["verdict"]) == ([str(other)], True)
    other.write_bytes(HEADER + ALLOCATION)
    assert explain(tmp_path)["verdict"].endswith("as far as was recorded.")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_in_a_browser(snapshot, tmp_path):
    from playwright.sync_api import sync_playwright

    output_of(*VRAMP, "explain", "-", snapshot, "--html", tmp_path / "page.html", input=ERROR)
    with sync_playwright() as playwright:
        path, as_root = shutil.which("chromium"), os.geteuid() == 0
        page = playwright.chromium.launch(
            executable_path=path, chromium_sandbox=not as_root
        ).new_page()
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        canvas = page.locator("canvas[data-samples]")
        canvas.scroll_into_view_if_needed()

        assert HOSTILE in page.text_content("h1")
        assert (page.title(), page.locator("img").count()) == ("vramp explain", 0)
        assert "14.00 GiB" in page.locator(".ledger").first.text_content()

        everything = int(canvas.get_attribute("data-samples"))
        canvas.drag_to(
            canvas, source_position={"x": 300, "y": 50}, target_position={"x": 500, "y": 50}
        )
        assert int(canvas.get_attribute("data-samples")) < everything / 3
        canvas.dblclick()
        assert int(canvas.get_attribute("data-samples")) == everything

        frames = page.locator(".flame div")
        assert frames.count() == 4
        frames.last.click()
        assert frames.count() == 3
    assert (errors, len(requests)) == ([], 1)


def test_the_benchmarks_healthy_workloads_have_no_leak():
    devices = explain(*(ROOT / "bench/traces").iterdir())["devices"]
    assert [device["leaks"] for device in devices] == [[]] * 9
