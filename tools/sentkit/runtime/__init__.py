"""What runs inside Triton.

This package is copied into every generated model repository as `sentkit_runtime`, so its modules import
each other relatively and import nothing else from sentkit.
"""
