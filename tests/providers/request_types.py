"""The request types of the installed SDKs, in one form."""

from __future__ import annotations

import collections.abc
import enum
import functools
import importlib
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import botocore.session
import pydantic
import typing_extensions
from xai_sdk.proto import chat_pb2


@dataclass(frozen=True)
class Text:
    """A string; `choices` is empty where any will do."""

    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Many:
    """A list, or an object whose keys are the caller's."""

    item: Choice
    is_map: bool = False


@dataclass(frozen=True)
class Record:
    name: str
    # A function, since types refer to themselves.
    fields: Callable[[], dict[str, Choice]]


@dataclass(frozen=True)
class FreeForm:
    """A value whose keys the SDK leaves to the caller, so that its types do not show what it can ask for."""


Choice = tuple[Text | Many | Record | FreeForm, ...]


@dataclass(frozen=True)
class Api:
    name: str
    provider: str
    # The built-in files whose `known` tables count.
    files: tuple[str, ...]
    url: str
    body: Choice
    # A tool's kind is a key of its object, not the value of `type`.
    keyed: bool = False


def of_python(hint: Any) -> Choice:
    """Reads an annotation made of TypedDicts or of pydantic models."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is str:
        return (Text(),)
    if hint in (Any, object, dict):
        return (FreeForm(),)
    if isinstance(hint, typing_extensions.TypeAliasType):
        return of_python(hint.__value__)
    if isinstance(origin, typing_extensions.TypeAliasType):
        return of_python(arguments[0])
    if origin in (typing.Annotated, typing_extensions.Required, typing_extensions.NotRequired):
        return of_python(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return tuple(kind for argument in arguments for kind in of_python(argument))
    if origin in (typing.Literal, typing_extensions.Literal):
        choices = tuple(choice for choice in arguments if isinstance(choice, str))
        return (Text(choices),) if choices else ()
    if isinstance(origin, type) and arguments:
        if issubclass(origin, collections.abc.Mapping):
            return (Many(of_python(arguments[1]), is_map=True),)
        return (Many(of_python(arguments[0])),)
    if getattr(origin, "__name__", "") == "SequenceNotStr":
        return (Many(of_python(arguments[0])),)
    if isinstance(hint, type) and issubclass(hint, enum.Enum):
        return (Text(tuple(str(member.value) for member in hint)),)
    if typing_extensions.is_typeddict(hint) or (isinstance(hint, type) and issubclass(hint, pydantic.BaseModel)):
        # This is how generated SDKs mark a type that takes other keys beside its own.
        return (record_of(hint), FreeForm()) if "additional_properties" in vars(hint) else (record_of(hint),)
    if isinstance(hint, (str, typing.ForwardRef)):
        raise TypeError(f"cannot follow the reference {hint!r}")
    return ()


@functools.cache
def record_of(kind: type[Any]) -> Record:
    @functools.cache
    def fields() -> dict[str, Choice]:
        if not issubclass(kind, pydantic.BaseModel):
            return {key: of_python(hint) for key, hint in typing_extensions.get_type_hints(kind).items()}
        kind.model_rebuild(raise_errors=False)
        return {field.alias or key: of_python(field.annotation) for key, field in kind.model_fields.items()}

    return Record(f"{kind.__module__}.{kind.__name__}", fields)


def of_botocore(shape: Any) -> Choice:
    match shape.type_name:
        case "string":
            return (Text(tuple(shape.enum)),)
        case "list":
            return (Many(of_botocore(shape.member)),)
        case "map":
            return (Many(of_botocore(shape.value), is_map=True),)
        case "structure" if shape.is_document_type:
            return (FreeForm(),)
        case "structure":
            return (Record(shape.name, lambda: {key: of_botocore(item) for key, item in shape.members.items()}),)
    return ()


def of_protobuf(message: Any) -> Choice:
    """A message of xAI's gRPC API as its REST API takes it, where a tool has a `type` and an image a `url`."""

    def of_field(field: Any) -> Choice:
        kind = (
            of_protobuf(field.message_type)
            if field.message_type
            else (Text(),)
            if field.type == field.TYPE_STRING
            else ()
        )
        return (Many(kind),) if field.is_repeated else kind

    def fields() -> dict[str, Choice]:
        if message.name == "Tool":
            return {"type": (Text(tuple(field.name for field in message.fields)),)}
        is_image = message.name == "ImageUrlContent"
        return {"url" if is_image and it.name == "image_url" else it.name: of_field(it) for it in message.fields}

    return (Record(message.full_name, fields),)


def named(path: str) -> Choice:
    module, _, name = path.rpartition(".")
    return of_python(getattr(importlib.import_module(module), name))


def gemini_body() -> Choice:
    """The SDK has no type for the body: it spreads its `config` over the top level and `generationConfig`."""
    (config,) = named("google.genai.types.GenerateContentConfig")
    assert isinstance(config, Record)
    content = named("google.genai.types.Content")
    fields = config.fields() | {
        "contents": (Many(content),),
        "systemInstruction": content,
        "tools": (Many(named("google.genai.types.Tool")),),
    }
    del fields["httpOptions"]  # They stay in the client.
    return (Record("GenerateContentRequest", lambda: fields),)


def installed() -> list[Api]:
    def python(provider: str, files: tuple[str, ...], base: str, bodies: list[tuple[str, str]]) -> list[Api]:
        return [Api(name, provider, files, base + path, named(name)) for path, name in bodies]

    anthropic = [
        ("messages", "anthropic.types.message_create_params.MessageCreateParamsBase"),
        ("messages", "anthropic.types.beta.message_create_params.MessageCreateParamsBase"),
        ("messages/count_tokens", "anthropic.types.beta.message_count_tokens_params.MessageCountTokensParams"),
    ]
    openai = [
        ("responses", "openai.types.responses.response_create_params.ResponseCreateParamsBase"),
        ("responses", "openai.types.beta.response_create_params.ResponseCreateParamsBase"),
        ("responses/compact", "openai.types.responses.response_compact_params.ResponseCompactParams"),
        ("responses/input_tokens", "openai.types.responses.input_token_count_params.InputTokenCountParams"),
        ("chat/completions", "openai.types.chat.completion_create_params.CompletionCreateParamsBase"),
        ("embeddings", "openai.types.embedding_create_params.EmbeddingCreateParams"),
        # `explain` takes no WebSocket message, so the checker's configuration gives this path their shape.
        ("socket", "openai.types.responses.responses_client_event_param.ResponsesClientEventParam"),
        ("socket", "openai.types.beta.beta_responses_client_event_param.BetaResponsesClientEventParam"),
    ]
    openrouter = [
        ("chat/completions", "openrouter.components.ChatRequest"),
        ("responses", "openrouter.components.ResponsesRequest"),
        ("messages", "openrouter.components.MessagesRequest"),
    ]
    groq = [
        ("chat/completions", "groq.types.chat.completion_create_params.CompletionCreateParams"),
        ("embeddings", "groq.types.embedding_create_params.EmbeddingCreateParams"),
    ]
    mistral = [
        ("chat/completions", "mistralai.client.models.ChatCompletionRequest"),
        ("responses", "mistralai.client.models.CreateResponseRequest"),
        ("responses/input_tokens", "mistralai.client.models.CountResponseInputTokensRequest"),
        ("embeddings", "mistralai.client.models.EmbeddingRequest"),
    ]
    # These have no SDK of their own, and name OpenAI's and Anthropic's as theirs.
    chat, responses, messages = openai[4][1], openai[0][1], anthropic[1][1]
    azure = [("deployments/m/chat/completions", chat), ("v1/responses", responses)]
    deepseek = [("chat/completions", chat), ("responses", responses), ("anthropic/v1/messages", anthropic[0][1])]
    claude_on_vertex = [("anthropic/models/m:rawPredict", messages)]
    vertex = "https://aiplatform.googleapis.com/v1/projects/p/locations/global/publishers/"
    xai = of_protobuf(chat_pb2.GetCompletionsRequest.DESCRIPTOR)
    interactions = [("interactions", "google.genai._gaos.types.interactions.CreateModelInteraction")]
    google = "https://generativelanguage.googleapis.com/v1/"
    runtime = botocore.session.get_session().get_service_model("bedrock-runtime")
    bedrock = [("converse", "Converse"), ("converse-stream", "ConverseStream"), ("count-tokens", "CountTokens")]
    return [
        *python("anthropic", ("anthropic",), "https://api.anthropic.com/v1/", anthropic),
        *python("openai", ("openai",), "https://api.openai.com/v1/", openai),
        *python("openrouter", ("openrouter", "openai", "anthropic"), "https://openrouter.ai/api/v1/", openrouter),
        *python("gemini", ("gemini",), google, interactions),
        Api("google.genai.types", "gemini", ("gemini",), google + "models/m:generateContent", gemini_body(), True),
        *python("groq", ("openai",), "https://api.groq.com/openai/v1/", groq),
        *python("mistral", ("mistral", "openai"), "https://api.mistral.ai/v1/", mistral),
        *python("azure", ("openai",), "https://resource.example/openai/", azure),
        *python("deepseek", ("openai", "anthropic"), "https://api.deepseek.com/", deepseek),
        *python("vertex", ("anthropic",), vertex, claude_on_vertex),
        Api(
            "google.genai.types", "vertex", ("gemini",), vertex + "google/models/m:generateContent", gemini_body(), True
        ),
        Api("xai_sdk.proto", "xai", ("xai", "openai"), "https://api.x.ai/v1/chat/completions", xai),
        *(
            Api(
                f"botocore {operation}",
                "bedrock",
                ("bedrock",),
                f"https://bedrock-runtime.us-east-1.amazonaws.com/model/m/{path}",
                of_botocore(runtime.operation_model(operation).input_shape),
                keyed=True,
            )
            for path, operation in bedrock
        ),
    ]
