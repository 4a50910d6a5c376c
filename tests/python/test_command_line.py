import contextlib
import json
import os
import statistics
import subprocess
import sys

import pytest
import torch
from torch import nn

import opsmith
from opsmith import bench
from opsmith.bench import harness, report
from opsmith.cli import main


def run_info(isa):
    command = [sys.executable, "-m", "opsmith", "info", "--json"]
    return subprocess.run(
        command, env={**os.environ, "OPSMITH_ISA": isa}, capture_output=True, text=True
    )


def test_info_shows_the_version_and_level(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert opsmith.__version__ in text
    assert f"instruction set  {opsmith.info()['isa']}" in text


def test_the_environment_forces_a_level():
    assert json.loads(run_info("scalar").stdout)["isa"] == "scalar"


def test_an_unknown_level_is_an_error():
    result = run_info("mmx")
    assert result.returncode == 1
    assert 'OPSMITH_ISA: "mmx" is not a known instruction set' in result.stderr


def test_the_embedding_benchmark_reports_every_peer(capsys):
    pytest.importorskip("fbgemm_gpu")
    threads = str(torch.get_num_threads())
    assert (
        main(
            [
                "bench",
                "embedding",
                "--only",
                "small",
                "--seconds",
                "0",
                "--json",
                "--threads",
                threads,
            ]
        )
        == 0
    )
    cases, summary = json.loads(capsys.readouterr().out)["tables"]
    assert len(cases["rows"]) == 8
    for column in ("opsmith ms", "FBGEMM ms", "PyTorch ms", "random-row GB/s"):
        assert cases["rows"][0][column] > 0
    assert summary["rows"][0]["workload"] == "small"


def test_the_sparse_benchmark_checks_and_times_every_operator(capsys):
    pytest.importorskip("fbgemm_gpu")
    assert main(["bench", "sparse", "--only", "small", "--seconds", "0"]) == 0
    assert capsys.readouterr().out.count("| small ") == 37
    assert not opsmith.fbgemm.is_enabled()


def test_the_dynamic_benchmark_checks_its_tables_and_evicts(capsys):
    pytest.importorskip("torchrec")
    assert main(["bench", "dynamic", "--only", "small", "--seconds", "0", "--json"]) == 0
    steps, peers = (table["rows"] for table in json.loads(capsys.readouterr().out)["tables"])
    assert [row["new ids %"] > 9 for row in steps] == [False, False, True, True] * 2
    assert len(peers) == 2


def test_the_torchrec_benchmark_times_the_plugged_in_module(capsys):
    pytest.importorskip("torchrec")
    updates = opsmith.fbgemm.call_counts().get("embedding_update", 0)
    assert main(["bench", "torchrec", "--only", "small", "--seconds", "0", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["tables"][0]["rows"]) == 6
    assert opsmith.fbgemm.call_counts()["embedding_update"] > updates


def test_the_torchrec_benchmark_checks_and_times_whole_steps(capsys, monkeypatch):
    pytest.importorskip("torchrec")
    from opsmith.bench.torchrec import attention, dlrm

    for module, sizes in [
        (dlrm, {"ROWS": 50, "_SAMPLES": 16, "FEATURES": ["a", "b"], "PLAIN": dlrm.VARIANTS[2:]}),
        (attention, {"_SEQUENCES": 2, "_LONGEST": 30}),
    ]:
        for name, size in sizes.items():
            monkeypatch.setattr(module, name, size)
    chosen = ["dlrm", "all-to-all", "attention"]
    assert main(["bench", "torchrec", "--only", *chosen, "--seconds", "0", "--json"]) == 0
    assert [len(t["rows"]) for t in json.loads(capsys.readouterr().out)["tables"][2:]] == [1, 3, 6]


def test_the_serving_benchmark_checks_and_times_every_type(capsys):
    pytest.importorskip("fbgemm_gpu")
    assert main(["bench", "serving", "--only", "small", "--seconds", "0", "--json"]) == 0
    cases, *_, latency = json.loads(capsys.readouterr().out)["tables"]
    assert (len(cases["rows"]), len(latency["rows"])) == (12, 4)


def test_the_serving_benchmark_checks_and_times_a_whole_model(capsys, monkeypatch):
    pytest.importorskip("torchrec")
    from opsmith.bench.serving import recommender
    from opsmith.bench.torchrec import dlrm

    for module in (dlrm, recommender):
        monkeypatch.setattr(module, "ROWS", 50)
        monkeypatch.setattr(module, "FEATURES", ["a", "b"])
    monkeypatch.setattr(recommender, "_SAMPLES", 512)
    monkeypatch.setattr(recommender, "_DELTAS_A_SECOND", 20)
    assert main(["bench", "serving", "--only", "dlrm", "--seconds", "0", "--json"]) == 0
    tables = json.loads(capsys.readouterr().out)["tables"]
    assert [len(table["rows"]) for table in tables[-3:]] == [2, 2, 5]


def test_the_gemm_benchmark_checks_and_times_every_format(capsys, monkeypatch):
    pytest.importorskip("threadpoolctl")
    from opsmith.bench.gemm import integers, layers, rotation, squares

    monkeypatch.setattr(layers, "SHAPES", {"tiny": (256, 64)})
    for module in (layers, rotation):
        monkeypatch.setattr(module, "ROTATED_BYTES", 1 << 16)
    monkeypatch.setattr(integers, "SHAPES", ((9, 64, 32),))
    monkeypatch.setattr(squares, "_SIZES", (16,))
    chosen = ("complex64", "tiny", "integers")
    assert main(["bench", "gemm", "--only", *chosen, "--seconds", "0", "--json"]) == 0
    assert [len(t["rows"]) for t in json.loads(capsys.readouterr().out)["tables"]] == [1, 13, 24, 1]


def test_the_network_benchmarks_check_and_time_every_operator(capsys, monkeypatch):
    from opsmith.bench import conv, elementwise

    layers = [conv.Layer(8, 16, 24), conv.Layer(8, 16, 16, 3, 2, 16), conv.Layer(8, 3, 8, 7, 2)]
    monkeypatch.setattr(conv, "NETWORKS", {"tiny": layers})
    monkeypatch.setattr(elementwise, "_SHAPES", {"tiny": (1, 8, 6, 6)})
    monkeypatch.setattr(elementwise, "_ROTATED_BYTES", 0)
    for family, rows in [("conv", [4, 2, 2]), ("elementwise", [97])]:
        assert main(["bench", family, "--seconds", "0", "--json"]) == 0
        assert [len(t["rows"]) for t in json.loads(capsys.readouterr().out)["tables"]] == rows


def test_the_signal_benchmarks_check_and_time_every_kind(capsys, monkeypatch):
    from opsmith.bench import random, signal

    monkeypatch.setattr(signal, "_LENGTHS", (64, 101))
    monkeypatch.setattr(signal, "_POINTS", 512)
    monkeypatch.setattr(harness, "others_asleep", contextlib.nullcontext)
    monkeypatch.setattr(random, "_COUNT", 4096)
    for family, rows in [("signal", [9, 1]), ("fft", [9, 1]), ("random", [15])]:
        assert main(["bench", family, "--seconds", "0", "--json"]) == 0
        assert [len(t["rows"]) for t in json.loads(capsys.readouterr().out)["tables"]] == rows


@pytest.mark.filterwarnings("ignore")
def test_the_models_benchmark_checks_and_times_every_peer(capsys, monkeypatch):
    for package in ("nncf", "onnxruntime", "openvino", "ai_edge_litert"):
        pytest.importorskip(package)
    monkeypatch.setenv("CI", "true")
    from opsmith.bench import models

    def tiny():
        layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1)]
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 4)).eval()
        images = [(torch.randn(1, 3, 16, 16),) for _ in range(4)]
        return models.Workload(model, images, images, is_transformer=False)

    monkeypatch.setattr(models, "WORKLOADS", {"tiny": tiny})
    assert main(["bench", "models", "--seconds", "0", "--json"]) == 0
    floats, codes, memory, _ = (t["rows"][0] for t in json.loads(capsys.readouterr().out)["tables"])
    for library in ("opsmith", "ONNX Runtime", "OpenVINO", "XNNPACK"):
        assert min(floats[f"{library} ms"], codes[f"{library} ms"]) > 0
    assert 0 < codes["error %"] < 5
    assert memory["ONNX Runtime, float32 MB"] > 0


def test_the_scaling_benchmark_runs_each_size_in_a_new_process(capsys):
    assert main(["bench", "scaling", "--only", "convolution", "--json"]) == 0
    ((row,),) = (table["rows"] for table in json.loads(capsys.readouterr().out)["tables"])
    assert row["peak MiB at ten times"] > row["peak MiB"] + 5


def test_a_family_that_fails_does_not_lose_the_others_results(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bench, "FAMILIES", {"absent": [], "random": [], "models": ["no_such_peer"]})
    assert main(["bench", "--seconds", "0", "--save", str(tmp_path / "results.json")]) == 1
    messages = capsys.readouterr().err
    assert "models: skipped, for want of no_such_peer" in messages
    assert messages.endswith("as they have said above: absent\n")
    assert [len(table.rows) for table in report.load(tmp_path / "results.json")[1]] == [15]


def test_an_interrupted_run_keeps_the_families_that_it_finished(tmp_path, monkeypatch):
    def run_apart(family, settings):
        if family == "second":
            raise SystemExit
        return [report.Table(family)]

    monkeypatch.setattr(bench, "FAMILIES", {"first": [], "second": []})
    monkeypatch.setattr(bench, "_run_apart", run_apart)
    with pytest.raises(SystemExit):
        main(["bench", "--save", str(tmp_path / "results.json")])
    assert [table.title for table in report.load(tmp_path / "results.json")[1]] == ["first"]


def test_results_are_saved_and_charted(tmp_path):
    pytest.importorskip("matplotlib")
    saved, chart = tmp_path / "results.json", tmp_path / "chart.SVG"
    command = ["bench", "random", "--only", "normal", "--seconds", "0"]
    assert main([*command, "--save", str(saved), "--chart", str(chart)]) == 0
    ratios = [row["x PyTorch"] for row in json.loads(saved.read_text())["tables"][0]["rows"]]
    assert ">Random numbers / PyTorch<" in chart.read_text()
    assert f">{statistics.geometric_mean(ratios):.2f}<" in chart.read_text()


@pytest.mark.parametrize(
    ("flag", "name", "message"),
    [
        ("--save", "absent/a.json", "cannot write"),
        ("--save", "", "cannot write"),
        ("--chart", "a.txt", "--chart"),
    ],
)
def test_a_bad_output_is_refused_before_measuring(tmp_path, capsys, flag, name, message):
    assert main(["bench", "random", flag, str(tmp_path / name)]) == 1
    assert capsys.readouterr().err.startswith(f"opsmith: {message}")


def test_an_unknown_workload_is_an_error(capsys):
    assert main(["bench", "embedding", "--only", "huge"]) == 1
    assert "no workload 'huge'" in capsys.readouterr().err
