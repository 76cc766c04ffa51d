"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Sequence

from pydantic import Field

from baton.core.messages import Logprob
from baton.errors import RequestError
from baton.server.api.conversation import Message
from baton.server.api.openai_base import OpenAIReply, OpenAIRequest
from baton.server.api.reply import Reply, Sample, finite
from baton.server.api.request import Order
from baton.server.api.schema import Json, Objects
from baton.server.frontend import Frontend


class ChatRequest(OpenAIRequest):
    messages: Objects[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = 0
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)
    reasoning_effort: str | None = None

    async def order(self, frontend: Frontend) -> Order:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        prompt = await frontend.encode(self._render(frontend), add_special_tokens=False)  # the template adds them
        # At least one token, so that a prompt which fills the context is refused for its length.
        room_left = max(1, frontend.card.context_length - len(prompt))
        return Order(prompt, self, self.top_logprobs if self.logprobs else None, room_left)

    def _render(self, frontend: Frontend) -> str:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return frontend.template.render(
            [message.for_template(f"messages[{i}]") for i, message in enumerate(self.messages)],
            add_generation_prompt=not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            variables=effort | self.chat_template_kwargs,
        )


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl-"
    body_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def whole_content(self, sample: Sample) -> Json:
        return {"message": {"role": "assistant", "content": sample.text}}

    def added_content(self, sample: Sample, text: str, is_first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}

    def format_logprobs(self, sample: Sample, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> Json:
        content = [
            self._entry(token, logprob.value) | {"top_logprobs": [self._entry(*other) for other in logprob.top]}
            for token, logprob in zip(tokens, logprobs, strict=True)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        tokenizer = self.frontend.tokenizer
        return {
            "token": tokenizer.token_text(token),
            "logprob": finite(logprob),
            "bytes": list(tokenizer.token_bytes(token)),
        }


async def prepare(frontend: Frontend, body: Json) -> Reply:
    request = ChatRequest.read(frontend, body)
    return ChatReply(frontend, request, [await request.order(frontend)])
