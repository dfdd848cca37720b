"""A rule-based stand-in for a chat model, so that the customer service example runs offline."""

import json
import re
import unicodedata

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk, ChatResult

KEYWORDS = {
    "human": r"\b(human|person|agent|manager)\b|人工|真人|经理",
    "refund": r"\b(refund|money back|return)|退款|退货|退钱",
    "complaint": r"\b(complain|terrible|awful|angry|broken|unacceptable)|投诉|太差|生气|坏了",
    "order": r"\b(order|parcel|package|deliver|ship|track)|订单|快递|物流|发货|包裹|[a-z]\d{4}",
}
STATUSES = {"shipped": "已发货", "delivered": "已送达", "processing": "正在处理"}
REPLIES = {
    "order": ("Your order {id} is {status}.", "您的订单{id}{status}。"),
    "refund": (
        "We will refund {amount:.2f} for order {id}.",
        "我们将为订单{id}退款{amount:.2f}元。",
    ),
    "unknown": ("I cannot find order {order_id}.", "没有找到订单{order_id}，请核对订单号。"),
    "no number": ("Could you give me your order number?", "请提供您的订单号。"),
    "complaint": ("I am sorry. We are looking into it.", "非常抱歉，我们正在处理。"),
    "human": ("I am passing you to a colleague.", "正在为您转接人工客服。"),
    "other": ("Hello! I can help with orders and refunds.", "您好！我可以帮您查询订单或办理退款。"),
}


class RuleBasedModel(BaseChatModel):
    @property
    def _llm_type(self):
        return "rule-based stand-in"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        first, *rest = self._stream(messages)
        return ChatResult(generations=[sum(rest, first)])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        for token in re.findall(r"\s*[!-~]+|\s*\S", _answer(messages[0].text, messages[-1].text)):
            yield ChatGenerationChunk(message=AIMessageChunk(token))


def _answer(task, text):
    text = unicodedata.normalize("NFKC", text)  # Chinese keyboards type full-width digits.
    if task.startswith("Classify"):
        return next(
            (it for it, words in KEYWORDS.items() if re.search(words, text.lower())), "other"
        )
    if task.startswith("Extract"):
        number = re.search(r"(?<![A-Za-z])[A-Za-z]\d{4}(?!\d)", text)
        return json.dumps({"order_id": number and number[0]})
    facts = json.loads(task.partition("\n")[2])
    is_chinese, kind, order = facts["language"] == "zh", facts["intent"], facts["order"] or {}
    if kind in ("order", "refund") and not order:
        kind = "unknown" if facts["entities"] else "no number"
    if order and is_chinese:
        order["status"] = STATUSES.get(order["status"], order["status"])
    return REPLIES[kind][is_chinese].format(**order, **facts["entities"])
