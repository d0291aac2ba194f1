"""The ensemble's Python steps. Modules that import `triton_python_backend_utils` work only inside Triton.

Each step computes once for many requests. For a single text, a numpy call or a Triton tensor costs more than its data
does, so a step only slices its results for each request.
"""
