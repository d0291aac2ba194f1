"""Rules about the source that import-linter cannot express."""

import ast
import re
from pathlib import Path

from sentkit.runtime.backends import BACKENDS

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "tools/sentkit"
MODULES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def find_modules(matches_node):
    return {name for name, tree in MODULES.items() if any(map(matches_node, ast.walk(tree)))}


def get_identifier(node):
    return getattr(node, "attr", None) or getattr(node, "id", "")


def test_only_a_task_and_its_loss_take_a_softmax_or_argmax_of_logits():
    modules = find_modules(lambda node: re.search("softmax|argmax|cross_entropy", get_identifier(node)))
    other_uses = {
        *("modeling/attention.py", "modeling/hierarchy.py", "modeling/pooling.py"),  # attention weights
        "training/aspect_markers.py",  # attention weights
        "engines/invariance.py",  # the longest text
        "training/masked_lm.py",  # logits of tokens
        "engines/quantization/simulation.py",  # the largest FP16 value
        "typos/language_model.py",  # probabilities over a vocabulary
    }
    assert modules - other_uses == {
        "runtime/tasks/multiclass.py",
        "evaluation/tasks/multiclass.py",
        "training/task_losses.py",
    }


def test_no_module_branches_on_the_name_of_a_runtime():
    def is_branch_on_runtime(node):
        operands = node.keys if isinstance(node, ast.Dict) else []
        if isinstance(node, ast.Compare | ast.MatchValue):
            operands = ast.walk(node)
        return any(isinstance(operand, ast.Constant) and operand.value in BACKENDS for operand in operands)

    modules = find_modules(is_branch_on_runtime) - {"extras.py"}  # an extra has the name of a runtime
    assert {name for name in modules if not re.search("(backends|builders)/", name)} == set()


def test_no_library_message_spells_an_option(cli):
    commands = ["train", "distill", "build-engine", "serve", "package", "predict", "evaluate", "bench", "import"]
    commands += ["data split", "data inspect", "monitor ingest", "monitor report", "monitor check", "monitor review"]
    commands += ["tune", "calibrate", "compare", "data correct", "data typos"]
    options = {option for name in commands for option in re.findall(r"--[\w-]+", cli(*name.split(), "--help").out)}

    def has_option(node):
        if not isinstance(node, ast.Raise | ast.Return | ast.Yield | ast.Assign | ast.Expr) or "option=" in (
            source := ast.unparse(node)
        ):
            return False
        return bool(options & set(re.findall(r"--[\w-]+", re.sub(r"`[^`]*`", "", source))))

    # The self-test runs the commands in child processes.
    assert {name for name in find_modules(has_option) if not name.startswith("cli/")} <= {"triton/self_test.py"}
