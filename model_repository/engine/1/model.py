from sentkit_runtime.steps.engine import EngineStep


class TritonPythonModel(EngineStep):
    """The class that Triton's Python backend looks for."""
