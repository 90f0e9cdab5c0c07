"""Checks chat messages and tools as people write them, and puts them in the harness's one form."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from rollbook.files.rows.row import InvalidRowError, by_column
from rollbook.harness.formats.base import whole_json
from rollbook.record.episode import CALLS_IN_CONTENT, Message, Tool


def _decoded(value: object) -> object:
    """Parquet files and spreadsheets hold nested values as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return whole_json(value) if value.strip() else None
    except ValueError as error:
        raise ValueError("it is text that is not valid JSON") from error


def _in_function(value: object) -> object:
    """A call or a tool may leave out OpenAI's wrapper."""
    is_bare = isinstance(value, dict) and not value.get("function")
    return value | {"function": value} if isinstance(value, dict) and is_bare else value


def _text(value: object) -> object:
    if not isinstance(value, list):
        return "" if value is None else value
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        raise ValueError("it has a part that is not text")
    return "".join(part["text"] for part in value)


class _Function(BaseModel):
    name: Annotated[str, Field(min_length=1)]
    arguments: Annotated[dict[str, Any] | None, BeforeValidator(_decoded)]


class _Call(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.strip().lower() if isinstance(role, str) else role),
    ]
    content: Annotated[str, BeforeValidator(_text)] = ""
    reasoning_content: str | None = Field(
        default=None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: Annotated[
        list[Annotated[_Call, BeforeValidator(_in_function)]] | None, BeforeValidator(_decoded)
    ] = None
    function_call: _Function | None = None
    tool_call_id: Annotated[str | None, Field(coerce_numbers_to_str=True)] = None
    weight: Annotated[int, Field(ge=0, le=1)] | None = None
    calls_in_content: bool | None = Field(default=None, alias=CALLS_IN_CONTENT)

    @model_validator(mode="before")
    @classmethod
    def _by_plain_names(cls, value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError("it must be an object with a role and content")
        fields = by_column(value.items())
        if not fields.keys() & {"content", "tool_calls", "function_call"}:
            raise ValueError("it has no content")
        return {name: item for name, item in fields.items() if item is not None}

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.function_call):
            raise ValueError("only the assistant's messages can have tool_calls")
        return self

    def plain(self, number: int) -> Message:
        calls = self.tool_calls or [_Call(function=f) for f in [self.function_call] if f]
        written = [
            {
                "id": call.id or f"call_{number}_{index}",
                "type": "function",
                "function": {
                    "name": call.function.name,
                    "arguments": json.dumps(call.function.arguments or {}, ensure_ascii=False),
                },
            }
            for index, call in enumerate(() if self.calls_in_content else calls)
        ]
        optional = {
            "reasoning_content": self.reasoning_content,
            "tool_calls": written,
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content,
            **{key: value for key, value in optional.items() if value},
            **({"weight": 0} if self.weight == 0 else {}),
        }


class _Description(BaseModel):
    """Templates print a tool as it is given, so its keys get the one order that harnesses use."""

    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: Annotated[dict[str, Any] | None, BeforeValidator(_decoded)] = Field(
        default=None, validation_alias=AliasChoices("parameters", "input_schema")
    )


class _Tool(BaseModel):
    function: _Description


class _Chat(BaseModel):
    messages: Annotated[list[_Message], BeforeValidator(_decoded)]
    tools: Annotated[
        list[Annotated[_Tool, BeforeValidator(_in_function)]] | None, BeforeValidator(_decoded)
    ]


def is_taught(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def read_chat(messages: object, tools: object) -> tuple[list[Message], list[Tool]]:
    """Return the messages up to the last reply to learn, and the tools. Raises InvalidRowError."""
    try:
        # Rows hold decimals, and may hold what no tokenizer or record would take.
        given = whole_json(json.dumps({"messages": messages, "tools": tools}, default=float))
        chat = _Chat.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in fault["loc"])
        cause = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "literal_error":
            cause += f", not {fault['input']!r:.40}"
        raise InvalidRowError(f"{place.lstrip('.')}: {cause}") from None
    except (ValueError, TypeError) as error:
        raise InvalidRowError(f"messages or tools hold what is not JSON text: {error}") from None
    found = [message.plain(number) for number, message in enumerate(chat.messages)]
    if not (replies := [number for number, message in enumerate(found) if is_taught(message)]):
        raise InvalidRowError("messages has no reply of the assistant to learn from")
    if found[0]["role"] == "assistant":
        raise InvalidRowError("messages starts with the assistant's reply, so it has no prompt")
    listed = [{"type": "function", **t.model_dump(exclude_none=True)} for t in chat.tools or ()]
    return found[: replies[-1] + 1], listed
