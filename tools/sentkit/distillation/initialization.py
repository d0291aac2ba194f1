"""A student's initial weights, fitted by least squares so that each block imitates one block of the teacher.

A teacher that cannot be pruned has no such blocks. Its student is a BERT that starts from its embeddings.

Forward pre-hooks fit each module just before it runs, on the student's own activations. One forward pass therefore
fits them all, and each corrects the errors of those before it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sentkit.distillation.activations import TeacherActivations, select_first_tokens
from sentkit.distillation.shapes import EncoderShape
from sentkit.modeling.architectures import Block, is_prunable, make_encoder
from sentkit.modeling.network import Network
from sentkit.modeling.torch_runner import convert_to_torch
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.packing import build_input_tensors

_RIDGE = 0.02
_RIDGE_DOUBLING_ROWS = 2000
"""The ridge is twice as high for this many rows as for infinitely many."""
_POSITION_DEVIATION = 0.2  # relative to that of the token embeddings


def select_layer_indices(teacher_layer_count: int, student_layer_count: int) -> list[int]:
    """Split the teacher's layers into `student_layer_count` equal ranges, and return the last index of each."""
    return [(index + 1) * teacher_layer_count // student_layer_count - 1 for index in range(student_layer_count)]


@torch.no_grad()
def fit_linear(linear: Any, inputs: Tensor, targets: Tensor, prior: Tensor | None = None) -> None:
    """Set the weight and bias of `linear` to the ridge regression of the rows of `targets` on those of `inputs`.

    The weight is regularised towards `prior`, or else towards zero.
    """
    prior = torch.zeros_like(linear.weight) if prior is None else prior
    centered = inputs - inputs.mean(0)
    covariance = centered.T @ centered / len(inputs)
    covariance.diagonal().add_(_RIDGE * (1 + _RIDGE_DOUBLING_ROWS / len(inputs)) * covariance.diagonal().mean() + 1e-8)
    linear.weight.copy_(
        prior + torch.linalg.solve(covariance, centered.T @ (targets - centered @ prior.T) / len(inputs)).T
    )
    linear.bias.copy_(targets.mean(0) - linear.weight @ inputs.mean(0))


def compute_basis(activations: TeacherActivations, size: int) -> Tensor:
    """Return the [teacher's hidden size, `size`] projection that keeps most of the teacher's states."""
    covariances = [
        activations.compute_states(index).T.cov(correction=0)
        for index, inputs in enumerate(activations.norm_inputs)
        if len(inputs) == len(activations.norm_inputs[0])
    ]
    covariances += covariances[:1] * (len(covariances) // 4)  # the embeddings are a student's only input
    covariance = torch.stack(covariances).double().mean(0)
    # Standardised, because a few channels have most of the variance.
    deviations = covariance.diagonal().sqrt()[:, None] + 1e-6
    variances, components = torch.linalg.eigh(covariance / deviations / deviations.T)
    # A rotation spreads the variance evenly over the channels, which suits Adam and INT8.
    rotation = torch.linalg.qr(torch.randn(size, size, dtype=torch.double)).Q.to(covariance.device)
    basis: Tensor = (components[:, -size:] / deviations) @ rotation / variances[-size:].mean().sqrt()
    return basis.float()


@torch.no_grad()
def initialize_student(
    manifest: Manifest, teacher: Network, activations: TeacherActivations, shape: EncoderShape
) -> Network:
    """Return a student of `shape` on the device of `teacher`, fitted to its `activations`. It uses torch's seed."""
    tokens, device = activations.tokens, teacher.encoder.device
    config = shape.make_config(teacher.encoder.config, int(tokens.flatten_ids()[0]))
    student = Network(make_encoder(config), manifest).to(device).eval()
    fit_class = _ProjectedFit if shape.hidden_size < teacher.encoder.config.hidden_size else _PrunedFit
    if is_prunable(teacher.encoder.config):
        handles = fit_class(manifest, teacher, student, activations, shape).register_hooks()
    else:
        _initialize_from_embeddings(teacher, student)
        handles = _register_head_hooks(manifest, teacher, student, activations)
    with ExitStack() as hooks:
        for hook in handles:
            hooks.enter_context(hook)
        student(**convert_to_torch(build_input_tensors(tokens), device))
    return student


def _initialize_from_embeddings(teacher: Network, student: Network) -> None:
    """Give `student` random layers, and the principal components of the token embeddings of `teacher`."""
    for module in student.encoder.modules():
        if isinstance(module, nn.Linear | nn.LayerNorm):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding):
            module.weight.zero_()
    embeddings, source = student.encoder.embeddings, teacher.encoder.get_input_embeddings().weight
    normalized = nn.functional.normalize(source - source.mean(0))
    size = embeddings.word_embeddings.embedding_dim
    components = torch.linalg.eigh(normalized.T.cov().double()).eigenvectors[:, -size:].float()
    rotation = torch.linalg.qr(torch.randn(size, size)).Q[: components.shape[1]].to(source.device)
    table = normalized @ components @ rotation
    embeddings.word_embeddings.weight.copy_(table / table.std())
    for name in ("position_embeddings", "token_type_embeddings"):
        embeddings.get_submodule(name).weight.normal_(std=_POSITION_DEVIATION)


def _register_head_hooks(
    manifest: Manifest, teacher: Network, student: Network, activations: TeacherActivations
) -> Iterator[RemovableHandle]:
    """Register the hooks that fit the output layer of each head of `student` to the teacher's logits."""
    teacher_buffers = dict(teacher.heads.named_buffers())
    for name, buffer in student.heads.named_buffers():
        buffer.copy_(teacher_buffers[name])
    for head, columns in zip(student.heads, manifest.head_slices, strict=True):
        logits = activations.logits[:, columns]
        yield head.get_submodule("output").register_forward_pre_hook(
            lambda output, inputs, logits=logits: fit_linear(output, inputs[0], logits)
        )


@dataclass
class _StudentFit(ABC):
    """The hooks that fit the modules of `student`. A norm index is one into `TeacherActivations.norms`."""

    manifest: Manifest
    teacher: Network
    student: Network
    activations: TeacherActivations
    shape: EncoderShape

    def register_hooks(self) -> Iterator[RemovableHandle]:
        teacher, shape = self.teacher, self.shape
        for parameter in self.student.encoder.embeddings.parameters():
            parameter.zero_()  # the teacher may lack bigrams
        yield from self._initialize_embeddings_and_heads()
        assert teacher.architecture
        attention, feed_forward = teacher.architecture.attention, teacher.architecture.feed_forward
        head_size = EncoderShape.from_config(teacher.encoder.config).head_size
        for layer, index in zip(
            self.student.layers, select_layer_indices(len(teacher.layers), shape.layers), strict=True
        ):
            source = teacher.layers[index]
            heads = self._select_features(source, attention, shape.attention_heads, head_size)[:, : shape.head_size]
            neurons = self._select_features(source, feed_forward, shape.neurons, 1)
            yield from self._register_block_hooks(layer, source, attention, heads.flatten(), 2 * index + 1)
            yield from self._register_block_hooks(layer, source, feed_forward, neurons.flatten(), 2 * index + 2)

    def _select_features(self, source: nn.Module, block: Block, unit_count: int, unit_size: int) -> Tensor:
        """Return the [unit_count, unit_size] feature indices of the most important attention heads or neurons."""
        importances = self.activations.importances[source.get_submodule(block.output_projection)]
        units = importances.view(-1, unit_size).sum(1).topk(unit_count).indices
        return units[:, None] * unit_size + torch.arange(unit_size, device=units.device)

    def _match_rows(self, states: Tensor, inputs: Tensor) -> Tensor:
        return states if len(states) == len(inputs) else select_first_tokens(states, self.activations.tokens)

    def _register_block_hooks(
        self, layer: nn.Module, source: nn.Module, block: Block, features: Tensor, norm_index: int
    ) -> Iterator[RemovableHandle]:
        block_inputs: list[Tensor] = []

        def fit_input_projections(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            block_inputs.append(states := inputs[0][0])
            teacher_states = self._match_rows(self.activations.compute_states(norm_index - 1), states)
            for path in block.input_projections:
                weight, bias = (source.get_parameter(f"{path}.{name}")[features] for name in ("weight", "bias"))
                targets = nn.functional.linear(teacher_states, weight, bias)
                fit_linear(layer.get_submodule(path), states, targets, self._get_prior(weight))

        def fit_output_projection(projection: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            states, weight = inputs[0][0], source.get_parameter(f"{block.output_projection}.weight")[:, features]
            sums, residual = (
                self._match_rows(rows, states) for rows in (self._compute_sums(norm_index), block_inputs.pop())
            )
            fit_linear(projection, states, sums - residual, self._get_prior(weight))

        # The attention of the last layer reads every token, but its projections may be called on first tokens only.
        is_attention = self.teacher.architecture and block is self.teacher.architecture.attention
        entry = layer if is_attention else layer.get_submodule(block.input_projections[0])
        yield entry.register_forward_pre_hook(fit_input_projections, prepend=True)
        yield layer.get_submodule(block.output_projection).register_forward_pre_hook(fit_output_projection)
        yield from self._initialize_norm(layer.get_submodule(block.layer_norm), norm_index)

    @abstractmethod
    def _initialize_embeddings_and_heads(self) -> Iterable[RemovableHandle]:
        """Set their weights, or register the hooks that do."""

    @abstractmethod
    def _initialize_norm(self, norm: nn.Module, norm_index: int) -> Iterable[RemovableHandle]:
        """Set the weights of the student's `norm`, or register the hook that does."""

    @abstractmethod
    def _compute_sums(self, norm_index: int) -> Tensor:
        """Return the target for the sum of a block's input and its output projection."""

    @abstractmethod
    def _get_prior(self, teacher_weight: Tensor) -> Tensor | None:
        """Return the `prior` of `fit_linear`."""


class _PrunedFit(_StudentFit):
    """For a student as wide as the teacher, which starts from the teacher's weights."""

    def _initialize_embeddings_and_heads(self) -> Iterable[RemovableHandle]:
        self.student.encoder.embeddings.load_state_dict(self.teacher.encoder.embeddings.state_dict(), strict=False)
        self.student.heads.load_state_dict(self.teacher.heads.state_dict())
        return ()

    def _initialize_norm(self, norm: nn.Module, norm_index: int) -> Iterable[RemovableHandle]:
        norm.load_state_dict(self.activations.norms[norm_index].state_dict())
        return ()

    def _compute_sums(self, norm_index: int) -> Tensor:
        return self.activations.norm_inputs[norm_index]

    def _get_prior(self, teacher_weight: Tensor) -> Tensor:
        return teacher_weight


class _ProjectedFit(_StudentFit):
    """For a narrower student, whose hidden state approximates the teacher's in a basis from PCA."""

    @cached_property
    def _basis(self) -> Tensor:
        return compute_basis(self.activations, self.shape.hidden_size)

    def _initialize_embeddings_and_heads(self) -> Iterator[RemovableHandle]:
        embeddings, source = self.student.encoder.embeddings, self.teacher.encoder.embeddings
        tables = {name: weight for name, weight in embeddings.named_parameters() if weight.dim() == 2}
        for name, weight in source.named_parameters():
            if name in tables:
                tables[name].copy_((weight - weight.mean(1, keepdim=True)) * source.LayerNorm.weight @ self._basis)

        def standardize_embeddings(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            mean = inputs[0][0].mean(0)
            scale = (inputs[0][0] - mean).square().mean().sqrt()
            embeddings.word_embeddings.weight.sub_(mean)
            for table in tables.values():
                table.div_(scale)
            return (inputs[0] - mean) / scale

        yield embeddings.LayerNorm.register_forward_pre_hook(standardize_embeddings)
        yield from self._initialize_norm(embeddings.LayerNorm, 0)
        yield from _register_head_hooks(self.manifest, self.teacher, self.student, self.activations)

    def _initialize_norm(self, norm: nn.Module, norm_index: int) -> Iterator[RemovableHandle]:
        def match_moments(norm: Any, inputs: tuple[Tensor, ...]) -> None:
            normalized = nn.functional.layer_norm(inputs[0][0], norm.normalized_shape, eps=norm.eps)
            targets = self._match_rows(self._compute_sums(norm_index), normalized)
            norm.weight.copy_((targets.std(0, correction=0) + 1e-6) / (normalized.std(0, correction=0) + 1e-6))
            norm.bias.copy_(targets.mean(0) - norm.weight * normalized.mean(0))

        yield norm.register_forward_pre_hook(match_moments)

    def _compute_sums(self, norm_index: int) -> Tensor:
        # The teacher's LayerNorm is not diagonal in this basis, so the target is its output.
        states = self.activations.compute_states(norm_index) @ self._basis
        return states - states.mean(0)

    def _get_prior(self, teacher_weight: Tensor) -> None:
        return None
