from sentkit_runtime.steps.preprocess import PreprocessStep


class TritonPythonModel(PreprocessStep):
    """The class that Triton's Python backend looks for."""
