"""The several fields by which clients switch a model's thinking, and the template's variables for them."""

from typing import Any, Self

from pydantic import AliasChoices, Field, model_validator

from baton.server.api.schema import Json, Schema
from baton.server.api.unsupported import THINKING_BUDGET, unsupported

Effort = str | float

_TYPES = ("enabled", "disabled", "adaptive")


class Switch(Schema):
    """`reasoning` as OpenRouter has it, or `thinking` as Anthropic and DeepSeek do."""

    effort: Effort | None = Field(default=None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    enabled: bool | None = Field(default=None, validation_alias=AliasChoices("enabled", "enable"))
    type: str | None = None
    exclude: bool = False
    budget_tokens: int | None = None
    max_tokens: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_any_form(cls, fields: Any) -> Any:
        if isinstance(fields, str):
            return {"type" if fields in _TYPES else "effort": fields}
        return {"enabled": fields} if isinstance(fields, bool) else fields

    def is_on(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


class EffortFields(Schema):
    reasoning_effort: Effort | None = None
    reasoning: Switch = Field(default_factory=Switch)
    thinking: Switch = Field(default_factory=Switch)
    enable_thinking: bool | None = None

    @model_validator(mode="after")
    def _refuse_budgets(self) -> Self:
        for name, switch in (("reasoning", self.reasoning), ("thinking", self.thinking)):
            if switch.is_on() is not False and (switch.budget_tokens or switch.max_tokens):
                key = "budget_tokens" if switch.budget_tokens else "max_tokens"
                raise unsupported(f"{name}.{key}", THINKING_BUDGET)
        return self

    def effort_variables(self) -> Json:
        """The fields rank as in SGLang. DeepSeek's templates read `thinking`, and Qwen's `enable_thinking`."""
        effort = _first(self.thinking.effort, self.reasoning.effort, self.reasoning_effort)
        effort = "none" if effort == "off" else effort
        by_effort = None if effort is None else effort != "none"
        is_on = _first(self.thinking.is_on(), self.enable_thinking, by_effort, self.reasoning.is_on())
        variables = {"reasoning_effort": effort, "thinking": is_on, "enable_thinking": is_on}
        return {name: value for name, value in variables.items() if value is not None}


def _first(*values: object) -> object:
    return next((value for value in values if value not in (None, "")), None)
