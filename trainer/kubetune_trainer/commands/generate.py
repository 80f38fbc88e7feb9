"""`kubetune generate`: loads a model as a server would, and prompts it as training did."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kubetune_api.errors import InputError
from kubetune_api.manifest import Manifest
from kubetune_api.spec.data import Columns
from kubetune_trainer.commands.model_files import find_model
from kubetune_trainer.commands.models import Model, open_model
from kubetune_trainer.commands.prompts import prompt_encoder
from kubetune_trainer.commands.settings import PROMPT_FIELDS, Overrides, with_fields
from kubetune_trainer.data.encoding.instructions import instruct, read_pool
from kubetune_trainer.data.examples import Content, Example, Tokens
from kubetune_trainer.data.formats.cells import require_unicode, with_location
from kubetune_trainer.data.formats.conversation import Conversation
from kubetune_trainer.data.formats.messages import IMAGE
from kubetune_trainer.data.images import find_image
from kubetune_trainer.data.rows import Row
from kubetune_trainer.data.templates.text import leading_ids
from kubetune_trainer.model.generation.decoding import Decoding
from kubetune_trainer.model.weights.config import takes_images
from kubetune_trainer.scoring.replies import ReplyReader
from kubetune_trainer.tasks import TASKS

log = logging.getLogger(__name__)

_LABELS_SHOWN = 5


@dataclass(frozen=True)
class Request:
    prompt: str
    system: str | None = None
    instruction: str | None = None
    """Replaces the job's own instruction."""
    images: Sequence[Path] = ()
    raw: bool = False
    max_new_tokens: int = 256
    temperature: float = 0
    seed: int | None = None
    overrides: Sequence[str] = ()


def answer(name: str, request: Request) -> str:
    overrides = Overrides(request.overrides, PROMPT_FIELDS)
    with find_model(name, overrides.revision) as files:
        settings = overrides.applied_to(files.job)
        instruction = _instruction(settings) if request.instruction is None else request.instruction
        settings = with_fields(settings, "data", instruction=None, instruction_file=None)
        model = open_model(files, settings)
        if request.images and not model.source.vision:
            if model.labels or not takes_images(model.source.config):
                raise InputError("--image: this model takes no images")
            # Text alone does without the processor, which may need further libraries.
            model = open_model(
                files, with_fields(with_fields(settings, task="sft"), "data", columns=Columns(image="_"))
            )
        is_raw = request.raw or TASKS[settings.spec.task].continues_text
        row = _prompt(model, request, instruction, is_raw)
        with model.loaded(settings.spec.model.dtype) as loaded:
            if model.labels:
                shares = sorted(zip(loaded.probabilities([row])[0], model.labels, strict=True), reverse=True)
                return "\n".join(f"{share:.3f}  {label}" for share, label in shares[:_LABELS_SHOWN])
            loaded.stop_as_served(reader := ReplyReader(model.source.tokenizer, model.source.template))
            (reply,) = loaded.sample([row], Decoding(request.max_new_tokens, reader.stop_ids, request.temperature))
    if reader.is_cut(reply):
        log.info("The reply was cut at %d tokens", len(reply))
    return reader.text(reply)


def _instruction(settings: Manifest) -> str:
    """Of several instructions take the first, as evaluation does."""
    try:
        return next(iter(read_pool(settings)), "")
    except InputError as error:
        raise InputError(f"{error}. Give the instruction with --instruction") from None


def _prompt(model: Model, request: Request, instruction: str, is_raw: bool) -> Row:
    source, encoder = model.source, prompt_encoder(model, [])
    if model.labels and (request.system or request.raw or request.temperature):
        raise InputError("--system, --raw and --temperature do not apply to a classifier")
    if is_raw and (request.system or request.images):
        raise InputError("--system and --image need a template, and this prompt is continued as plain text")
    text = instruct(request.prompt, instruction, source.template.details_heading) if instruction else request.prompt
    require_unicode(text, "PROMPT")
    with with_location("--image"):
        images = tuple(find_image(str(path.absolute()), "", source.manifest) for path in request.images)
    content: Content
    if is_raw:
        content = Tokens(leading_ids(source.tokenizer) + source.tokenizer.encode(text, add_special_tokens=False), [])
    else:
        texts = {"system": request.system} if request.system else {}
        texts["user"] = IMAGE * (len(images) - text.count(IMAGE)) + text
        content = Conversation([{"role": role, "content": text} for role, text in texts.items()])
    if not (row := encoder.encode([Example("PROMPT", [content], images=images)])[0]):
        raise InputError(f"the prompt is too long: the model takes at most {encoder.max_length:,} tokens")
    return replace(row, seed=secrets.randbits(64) if request.seed is None else request.seed)
