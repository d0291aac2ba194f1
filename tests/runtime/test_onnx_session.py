import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from packaging.version import Version

from sentkit.runtime.backends.onnx_session import create_session, create_shared_sessions

INPUTS = {"ids": np.arange(8, dtype=np.int64)}
SHARES_PACKED_WEIGHTS = Version(onnxruntime.__version__) >= Version("1.21")


@pytest.fixture(scope="module")
def graph_path(tmp_path_factory):
    """Embeddings and one MatMul above 1 MiB, then smaller MatMuls. No size is a multiple of the kernels' alignment."""
    rng, value = np.random.default_rng(1), ir.val("ids", ir.DataType.INT64, ir.Shape([8]))
    graph = ir.Graph([value], [], nodes=[], opset_imports={"": 20}, name="products")
    tape = ir.tape.Tape(graph)
    for index, shape in enumerate([(511, 515), (515, 601), (601, 33), (33, 35), (35, 7)]):
        weight = tape.initializer(ir.tensor(rng.normal(size=shape).astype(np.float32)), f"weight_{index}")
        value = tape.op("MatMul", [value, weight]) if index else tape.op("Gather", [weight, value])
    value.type = ir.TensorType(ir.DataType.FLOAT)
    graph.outputs.append(value)
    ir.save(ir.Model(graph, ir_version=10), path := tmp_path_factory.mktemp("graph") / "products.onnx")
    return path


def check_outputs(sessions, graph_path):
    expected = create_session(graph_path, 1).run(None, INPUTS)[0]
    assert [session.get_session_options().intra_op_num_threads for session in sessions] == [2, 1]
    for session in sessions:
        np.testing.assert_allclose(session.run(None, INPUTS)[0], expected, atol=1e-5 * np.abs(expected).max())


def list_mapped_inodes(directory):
    lines = Path("/proc/self/maps").read_text("utf-8", "replace").splitlines()
    return [line.split()[4] for line in lines if str(directory) in line]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shared_sessions_map_one_unlinked_file_until_they_are_freed(graph_path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sessions = create_shared_sessions(graph_path, [2, 1])
    assert not list(tmp_path.iterdir())
    check_outputs(sessions, graph_path)
    assert len(set(list_mapped_inodes(tmp_path))) == 1
    sessions.pop()
    assert len(list_mapped_inodes(tmp_path)) == (2 if SHARES_PACKED_WEIGHTS else 1)
    sessions.pop()
    assert not list_mapped_inodes(tmp_path)


def test_sessions_load_without_a_temporary_directory(graph_path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    check_outputs(create_shared_sessions(graph_path, [2, 1]), graph_path)


def test_the_error_for_a_corrupt_graph_names_its_own_path(tmp_path):
    (path := tmp_path / "corrupt.onnx").write_bytes(b"\xff" * 2**21)
    with pytest.raises(Exception, match=r"corrupt\.onnx"):
        create_shared_sessions(path, [2, 1])
