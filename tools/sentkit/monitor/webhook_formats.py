"""The request and the response of each webhook format."""

import base64
import hmac
import html
import json
import re
from dataclasses import dataclass, field
from typing import Any

from sentkit.monitor.alert import MAX_NAMED_TOPICS, Alert
from sentkit.monitor.settings import WebhookFormat
from sentkit.runtime.errors import format_parameter

FORMATS_BY_HOST: dict[str, WebhookFormat] = {
    "hooks.slack.com": "slack",
    "hooks.slack-gov.com": "slack",
    "oapi.dingtalk.com": "dingtalk",
    "oapi.dingtalk.io": "dingtalk",
    "qyapi.weixin.qq.com": "wecom",
    "open.feishu.cn": "feishu",
    "open.larksuite.com": "feishu",
}
SIGNED_FORMATS: tuple[WebhookFormat, ...] = ("dingtalk", "feishu")

# DingTalk, Feishu and WeCom cannot escape plain text. These full-width forms are not a mention or a link.
_FULL_WIDTH_MARKUP = str.maketrans("<>[]@", "＜＞［］＠")
_CODE_FIELDS: dict[WebhookFormat, tuple[str, ...]] = {
    "dingtalk": ("errcode",),
    "feishu": ("code", "StatusCode"),
    "wecom": ("errcode",),
    "json": ("errcode",),  # DingTalk or WeCom behind a relay, whose host does not identify the format
}
_WECOM_MAX_TEXT_BYTES = 2048
_KEYWORD_HINT = 'the bot\'s keyword ("sentkit" is in every message)'
_HINTS_BY_CODE = {
    310000: f"Check SENTKIT_WEBHOOK_SECRET, the system clock, {_KEYWORD_HINT} and its IP allowlist",
    19021: "Check SENTKIT_WEBHOOK_SECRET and the system clock",
    19022: "Add this machine to the bot's IP allowlist",
    19024: f"Check {_KEYWORD_HINT}",
    93000: "Check the key in the webhook's URL, and that the bot is still in the group",
    # Not retried, since DingTalk then rejects every message for ten minutes.
    **dict.fromkeys((45009, 130101, 410100), "The bot is over its rate limit of 20 messages a minute"),
}
_BUSY_CODES = (-1, 11232)
_CONTENT_FILTER_CODES = range(430101, 430105)  # DingTalk: an unsafe link, or inappropriate text, image or content


@dataclass(frozen=True)
class Message:
    body: dict[str, Any]
    query: dict[str, str] = field(default_factory=dict)


class DeliveryError(Exception):
    """A message was not delivered. The error never quotes the response body, which may contain the webhook's URL."""

    def __init__(
        self, cause: str, hint: str | None = None, *, is_transient: bool = False, retry_after: float = 0
    ) -> None:
        hint = hint or f"Check {format_parameter('webhook_url')} and {format_parameter('webhook_format')}"
        super().__init__(f"{cause}. {hint}")
        self.is_transient, self.retry_after = is_transient, retry_after


class ContentRejectedError(DeliveryError):
    """The receiver's content filter rejected the text, and would reject it again."""


def _compute_signature(key: str, message: str) -> str:
    return base64.b64encode(hmac.digest(key.encode(), message.encode(), "sha256")).decode()


def build_message(webhook_format: WebhookFormat, alert: Alert, secret: str | None, now: float) -> Message:
    """Return the request for `alert` in `webhook_format`. With a `secret`, it is signed for the Unix time `now`."""
    text = alert.to_text()
    if webhook_format == "slack":
        return Message({"text": html.escape(text, quote=False), "mrkdwn": False, "unfurl_links": False})
    if webhook_format == "dingtalk":
        timestamp = str(int(1000 * now))
        signed = (
            {"timestamp": timestamp, "sign": _compute_signature(secret, f"{timestamp}\n{secret}")} if secret else {}
        )
        return Message({"msgtype": "text", "text": {"content": text.translate(_FULL_WIDTH_MARKUP)}}, signed)
    if webhook_format == "feishu":
        timestamp = str(int(now))
        signed = {"timestamp": timestamp, "sign": _compute_signature(f"{timestamp}\n{secret}", "")} if secret else {}
        return Message({**signed, "msg_type": "text", "content": {"text": text.translate(_FULL_WIDTH_MARKUP)}})
    if webhook_format == "wecom":
        texts = (alert.to_text(count).translate(_FULL_WIDTH_MARKUP) for count in range(MAX_NAMED_TOPICS, -1, -1))
        content = next(text for text in texts if len(text.encode()) <= _WECOM_MAX_TEXT_BYTES)
        return Message({"msgtype": "text", "text": {"content": content}})
    return Message({"text": text, **alert.to_dict()})


def check_response(webhook_format: WebhookFormat, status: int, body: bytes, retry_after: str) -> None:
    """Raise DeliveryError unless `status` and `body` mean success. `retry_after` is the Retry-After header."""
    if status in (408, 429) or status >= 500:
        delay = float(retry_after) if re.fullmatch(r"[0-9]{1,9}", retry_after) else 0
        raise DeliveryError(f"HTTP {status}", "The receiver is busy or down", is_transient=True, retry_after=delay)
    # DingTalk, Feishu and WeCom report an error as HTTP 200 with a code in the body.
    if (code := _parse_error_code(webhook_format, body)) and (webhook_format, code) != ("json", 200):
        if code in _CONTENT_FILTER_CODES:
            raise ContentRejectedError(f"error {code}", "The receiver's content filter rejects the message")
        if code in _BUSY_CODES:
            raise DeliveryError(f"error {code}", "The receiver is busy", is_transient=True)
        raise DeliveryError(f"error {code}", _HINTS_BY_CODE.get(code))
    if not 200 <= status < 300:
        is_error_name = webhook_format == "slack" and re.fullmatch(rb"[a-z]+(_[a-z]+){1,6}", body)
        raise DeliveryError(f"HTTP {status}, {body.decode()}" if is_error_name else f"HTTP {status}")
    if webhook_format != "json" and webhook_format in _CODE_FIELDS and code is None:
        raise DeliveryError(f"the response is not in the format {webhook_format}")


def _parse_error_code(webhook_format: WebhookFormat, body: bytes) -> int | None:
    try:
        response = json.loads(body)
        return next((int(response[name]) for name in _CODE_FIELDS.get(webhook_format, ()) if name in response), None)
    except (ValueError, TypeError, OverflowError):
        return None
