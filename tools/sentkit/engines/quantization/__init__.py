"""FP16 conversion, INT8 calibration, and their simulation on the CPU."""
