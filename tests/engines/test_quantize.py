import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from sentkit.engines.builders.onnxruntime import OnnxRuntimeBuilder
from sentkit.engines.builders.tensorrt import TensorRTBuilder
from sentkit.engines.linear_layers import find_int8_matmuls, find_linear_layers
from sentkit.engines.onnx_model import clone_onnx, get_weight, serialize_onnx, set_weight
from sentkit.engines.quantization.scales import (
    choose_quantization_params,
    compute_entropy_threshold,
    compute_quantization_params,
)
from sentkit.engines.quantization.search import RecipeSearch, get_fallback_counts
from sentkit.engines.quantization.statistics import ActivationStatistics
from sentkit.engines.settings import BuildSettings
from sentkit.runtime.backends.onnx_runner import OnnxRunner

METHODS = ["minmax", "percentile", "entropy"]


@pytest.mark.parametrize("builder_fixture", ["cpu_builder", "graph_builder"])
@pytest.mark.parametrize(("method", "alpha"), [("minmax", 0), ("percentile", 0.5), ("entropy", None)])
def test_every_recipe_approximates_fp32_from_the_same_statistics(
    request, exported_model, float_graph, statistics, tokens, builder_fixture, method, alpha
):
    builder, manifest = request.getfixturevalue(builder_fixture), exported_model.manifest
    params = choose_quantization_params(float_graph, statistics, builder.scheme, method, alpha)
    int8_graph = builder.quantize_graph(float_graph, params)
    assert len(find_int8_matmuls(int8_graph)) == 10
    expected = OnnxRunner(manifest, serialize_onnx(float_graph)).compute_logits(tokens)
    logits = builder.create_trial_runner(manifest, int8_graph, is_timed=False).compute_logits(tokens)
    assert 0 < np.abs(expected - logits).mean() < 0.003 * np.abs(expected).mean()


def test_the_bias_of_a_quantized_layer_cancels_its_mean_rounding_error(float_graph, statistics, cpu_builder):
    name, (layer,) = list(find_linear_layers(float_graph).items())[1]
    params = choose_quantization_params(float_graph, statistics, cpu_builder.scheme, "minmax", 0)[name]
    int8_graph, inputs = cpu_builder.quantize_graph(float_graph, {name: params}), statistics[name].sample
    (node,) = find_int8_matmuls(int8_graph)
    weight, scale, weight_scales, bias = (get_weight(node.inputs[index]) for index in (1, 2, 3, 6))
    outputs = np.rint(inputs / scale) * scale @ (weight * weight_scales) + bias
    expected = inputs @ get_weight(layer.weight) + get_weight(layer.bias)
    np.testing.assert_allclose(outputs.mean(axis=0), expected.mean(axis=0), atol=2e-5)


@given(
    arrays(np.float32, (6, 4), elements=st.floats(-500, 500, width=32)),
    arrays(np.float32, (4, 3), elements=st.floats(-5, 5, width=32)),
    st.sampled_from([OnnxRuntimeBuilder, TensorRTBuilder]),
    st.sampled_from(METHODS),
    st.sampled_from([0, 0.5, 1]),
)
def test_scales_are_normal_fp32_and_cpu_weights_cannot_saturate(values, weight, builder_class, method, alpha):
    statistics = ActivationStatistics(values.min(axis=0).clip(max=0), values.max(axis=0).clip(min=0), values)
    params = compute_quantization_params(statistics, np.abs(weight).max(axis=1), builder_class.scheme, method, alpha)
    quantized_weight, weight_scales = params.quantize_weight(weight)
    for scales in (params.smoothing_scales, params.scale, weight_scales):
        assert scales.dtype == np.float32
        assert ((scales * params.scale >= np.finfo(np.float32).smallest_normal) & np.isfinite(scales)).all()
    errors = quantized_weight * weight_scales - weight / params.smoothing_scales[:, None]
    assert (np.abs(errors) <= 0.6 * weight_scales).all()
    if builder_class is OnnxRuntimeBuilder:
        assert 2 * 255 * np.abs(quantized_weight).max() <= np.iinfo(np.int16).max
    assert 0 <= params.zero_point <= (255 if builder_class is OnnxRuntimeBuilder else 0)


def test_entropy_threshold_clips_a_rare_outlier_but_not_a_uniform_distribution():
    rng = np.random.default_rng(0)
    assert 3 < compute_entropy_threshold(np.append(np.abs(rng.normal(size=100_000)), 50)) < 10
    assert compute_entropy_threshold(rng.random(100_000)) > 0.95


@pytest.mark.parametrize(
    ("activation_count", "expected"),
    [(1, []), (2, [1]), (8, [1, 2, 4, 7]), (9, [1, 2, 4, 8]), (24, [1, 2, 4, 8, 16, 23])],
)
def test_fallback_counts_double_until_one_activation_is_left(activation_count, expected):
    assert get_fallback_counts(activation_count) == expected


def test_the_search_tries_every_method_and_then_leaves_the_sensitive_layer_in_float(
    exported_model, float_graph, tokens, cpu_builder
):
    # One outlier channel that the next layer ignores. With no smoothing, it determines the scale.
    outlier_graph = clone_onnx(float_graph)
    (first_layer,), (second_layer,) = list(find_linear_layers(outlier_graph).values())[2:4]
    bias, weight = get_weight(first_layer.bias).copy(), 8 * get_weight(second_layer.weight)
    bias[0], weight[0] = 3000, 0
    set_weight(first_layer.bias, bias)
    set_weight(second_layer.weight, weight)
    search = RecipeSearch(exported_model.manifest, outlier_graph, cpu_builder, tokens)

    int8_graph, chosen_trial, trials = search.find_recipe(
        tokens, BuildSettings(smoothing=0), max_disagreement=0.01, evaluation_count=1000
    )
    assert [trial.method for trial in trials[:3]] == METHODS
    assert chosen_trial.layers_in_float == ("layer.0.output.dense",)
    assert chosen_trial.changed <= 0.01 < min(trial.changed for trial in trials[:3])
    assert len(find_int8_matmuls(int8_graph)) == 9
    # 2,048 of the full layer's 8,192 weights. The last layer computes few rows.
    assert 0.2 < chosen_trial.float_fraction < 0.25
    assert all(trial.texts_per_second > 0 for trial in trials)

    _, smoothed_trial, _ = search.find_recipe(tokens, BuildSettings(), max_disagreement=0.01, evaluation_count=1000)
    assert (smoothed_trial.method, smoothed_trial.layers_in_float) == ("minmax", ())
