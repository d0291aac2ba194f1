"""Call a sentkit model on Triton, over gRPC."""

from sentkit_client.client import AsyncClient, Client
from sentkit_client.errors import (
    AuthenticationError,
    ClientError,
    DeadlineError,
    InvalidInputError,
    ModelNotFoundError,
    OverloadedError,
    ServerError,
    UnavailableError,
)
from sentkit_client.results import ModelInfo, Prediction, Result
from sentkit_client.settings import TLS

__all__ = [
    "TLS",
    "AsyncClient",
    "AuthenticationError",
    "Client",
    "ClientError",
    "DeadlineError",
    "InvalidInputError",
    "ModelInfo",
    "ModelNotFoundError",
    "OverloadedError",
    "Prediction",
    "Result",
    "ServerError",
    "UnavailableError",
]
