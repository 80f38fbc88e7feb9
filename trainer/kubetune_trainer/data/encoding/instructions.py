"""Puts an instruction before each prompt: the same for all rows, or one drawn from a pool."""

import json
from dataclasses import asdict, replace

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_trainer.data.encoding.preprocessor import Preprocessor
from kubetune_trainer.data.examples import Content, Example
from kubetune_trainer.data.formats.cells import with_location
from kubetune_trainer.data.formats.conversation import Conversation
from kubetune_trainer.data.formats.messages import IMAGE
from kubetune_trainer.data.readers.text_files import FilePosition, read_lines
from kubetune_trainer.data.rows import Row
from kubetune_trainer.inputs.locations import locate
from kubetune_trainer.runtime.seeding import derive_seed


class Instructions:
    def __init__(self, pool: list[str], seed: int, preprocessor: Preprocessor) -> None:
        self.pool, self._seed, self._heading = pool, seed, preprocessor.template.details_heading
        if preprocessor.vision and any(IMAGE in instruction for instruction in self.pool):
            raise InputError(f"data.instruction: an instruction cannot hold {IMAGE}")
        self.first = self.pool[0] if self.pool else ""
        self.longest = max(self.pool, key=lambda text: len(preprocessor.tokenizer.tokenize(text)), default="")

    @property
    def vary(self) -> bool:
        return len(self.pool) > 1

    def drawn(self, epoch: int, *row: int) -> str:
        return self.pool[derive_seed(self._seed, "instruction", epoch, *row) % len(self.pool)] if self.pool else ""

    def applied(self, example: Example, instruction: str) -> Example:
        if not instruction:
            return example
        with with_location(example.where):
            return replace(example, contents=[self._before(instruction, content) for content in example.contents])

    def _before(self, instruction: str, content: Content) -> Conversation:
        if not isinstance(content, Conversation):
            raise InputError("the row has no prompt to put an instruction before")
        return content.with_prompt(instruct(content.prompt, instruction, self._heading))


def read_pool(manifest: Manifest) -> list[str]:
    data = manifest.spec.data
    if not data.instruction_file:
        return [data.instruction] if data.instruction else []
    lines = read_lines(locate(manifest, data.instruction_file), FilePosition())
    if not (pool := [line.strip() for _, line in lines if line.strip()]):
        raise InputError(f"data.instructionFile: {data.instruction_file} is empty")
    return pool


def instruct(prompt: str, instruction: str, details_heading: str) -> str:
    joint = "\n\n" if details_heading in prompt else details_heading
    return instruction + ("" if instruction[-1].isspace() else joint) + prompt


def serialize_example(example: Example) -> str:
    """Serialise an example for `Row.untokenised`."""
    contents = [asdict(content) for content in example.contents if isinstance(content, Conversation)]
    return json.dumps([example.where, contents], default=str)


def deserialize_example(row: Row) -> Example:
    where, contents = json.loads(row.untokenised)
    cells = row.origin.row if row.serialized_origin else None
    return Example(where, [Conversation(**content) for content in contents], row.group, row.images, row=cells)
