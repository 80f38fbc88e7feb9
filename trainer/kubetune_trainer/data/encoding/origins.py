"""Notes on a tokenised row what a scorer needs of the example that it was made from."""

from dataclasses import replace
from itertools import takewhile

from kubetune_trainer.data.encoding.preprocessor import Preprocessor
from kubetune_trainer.data.examples import Content, Example, Tokens
from kubetune_trainer.data.formats.columns import UNDESIRABLE
from kubetune_trainer.data.formats.conversation import Conversation
from kubetune_trainer.data.formats.messages import IMAGE
from kubetune_trainer.data.formats.tool_calls import function_of
from kubetune_trainer.data.rows import IGNORE_INDEX, Origin, Row
from kubetune_trainer.data.templates.base import without_stop


def with_origin(row: Row, example: Example, content: Content, at: int | None, preprocessor: Preprocessor) -> Row:
    """Add the origin, if the example has kept its row. Of a conversation, message `at` is what follows the prompt."""
    if example.row is None:
        return row
    origin, tokenizer = Origin(example.where, example.row), preprocessor.tokenizer
    if isinstance(content, Conversation) and at is not None:
        history = content.messages[:at]
        prompt = next((m["content"] for m in reversed(history) if m["role"] == "user"), "")
        images = sum(message["content"].count(IMAGE) for message in history) if row.images else 0
        origin = origin._replace(prompt=prompt, images=images)
        if at in content.replies and example.group != UNDESIRABLE:
            reply, stops = content.messages[at], [*preprocessor.template.stop_tokens, tokenizer.eos_token]
            functions = map(function_of, reply.get("tool_calls", ()))
            calls = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
            origin = origin._replace(expected=without_stop(reply["content"], stops), tool_calls=calls)
    elif row.prompt_length:
        prompt = tokenizer.decode(row.input_ids[: row.prompt_length].tolist(), skip_special_tokens=True)
        origin = origin._replace(prompt=prompt)
        if isinstance(content, Tokens) and content.prompt_length:
            trained = takewhile(lambda label: label != IGNORE_INDEX, content.labels[content.prompt_length :])
            origin = origin._replace(expected=tokenizer.decode(list(trained), skip_special_tokens=True))
    return replace(row, serialized_origin=origin.serialized())
