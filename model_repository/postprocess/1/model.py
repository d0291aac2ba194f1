from sentkit_runtime.steps.postprocess import PostprocessStep


class TritonPythonModel(PostprocessStep):
    """The class that Triton's Python backend looks for."""
