"""`kubetune predict`: writes each row of a source with the model's prediction, a batch at a time."""

import base64
import hashlib
import json
import logging
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from kubetune_api.errors import ExitCode, InputError, KubetuneError
from kubetune_api.records import Inputs
from kubetune_api.spec.data import Columns
from kubetune_trainer.commands.model_files import find_model
from kubetune_trainer.commands.models import LoadedModel, Model, open_model
from kubetune_trainer.commands.predictions_file import START_AGAIN, PredictionsFile, open_predictions
from kubetune_trainer.commands.progress import progress
from kubetune_trainer.commands.prompts import likely_columns, prompt_encoder
from kubetune_trainer.commands.settings import ROW_FIELDS, Overrides, pin_sources, read_source, with_fields
from kubetune_trainer.data.encoding.encoder import Encoder
from kubetune_trainer.data.readers.sources import Cursor, PinnedSource, RawRow
from kubetune_trainer.data.rows import Row
from kubetune_trainer.inputs.locations import LocalPath, matches
from kubetune_trainer.model.generation.decoding import Decoding
from kubetune_trainer.runtime.seeding import derive_seed
from kubetune_trainer.scoring.replies import ReplyReader
from kubetune_trainer.storage.checksums import hash_files

log = logging.getLogger(__name__)

_USUAL_NEW_TOKENS = 256
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".py")


class StoppedEarlyError(KubetuneError):
    exit_code = ExitCode.INTERRUPTED


@dataclass(frozen=True)
class Request:
    source: str
    output: Path
    max_new_tokens: int | None = None
    temperature: float = 0
    seed: int = 0
    overwrite: bool = False
    overrides: Sequence[str] = ()


class _Input(NamedTuple):
    record: RawRow
    prompt: Row | None
    problem: str
    """Why it has no prompt."""
    digest: str
    """Of all rows up to this one."""


def predict(name: str, request: Request) -> int:
    """Write the predictions that the output lacks. Returns the number of its rows."""
    overrides = Overrides(request.overrides, ROW_FIELDS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_predictions(request.output, request.overwrite) as output:
        try:
            with find_model(name, overrides.revision) as files:
                settings = overrides.applied_to(files.job)
                given = read_source(settings, request.source, "FILE")
                inputs = pin_sources(settings, {"FILE": given}, Inputs(), hashed=False)
                model = open_model(files, with_fields(settings, "data", validation=[given]))
                columns = (
                    [given.columns] if given.columns else likely_columns(settings, "data.columns" in overrides.fields)
                )
                encoder = prompt_encoder(model, columns, "data.maxLength" in overrides.fields)
                source = PinnedSource(given, with_fields(settings, "data", columns=Columns()), inputs)
                _Predictor(model, encoder, source, request).write(output)
        except KeyboardInterrupt:
            rows, unless = output.written.rows, " without --overwrite" if request.overwrite else ""
            raise StoppedEarlyError(f"interrupted after {rows:,} rows. Run it again{unless} to go on") from None
        return output.written.rows


class _Predictor:
    def __init__(self, model: Model, encoder: Encoder, source: PinnedSource, request: Request) -> None:
        self._model, self._encoder, self._source, self._request = model, encoder, source, request
        self._spec, self._problems = model.source.manifest.spec, Counter[str]()
        self._added = ("prediction", "scores") if model.labels else ("prediction",)
        usual = self._spec.sampling.max_new_tokens if self._spec.rewards else _USUAL_NEW_TOKENS
        self._most = request.max_new_tokens or max(usual, self._spec.evaluation.max_new_tokens or 0)
        if model.labels and (request.max_new_tokens or request.temperature or request.seed):
            raise InputError("--max-new-tokens, --temperature and --seed do not apply to a classifier")
        for file in (file for path in source.source.paths for file in matches(source.manifest, path)):
            if isinstance(file, LocalPath) and file.path.samefile(request.output):
                raise InputError(f"--output: {request.output} is also read as FILE. Choose another")

    def write(self, output: PredictionsFile) -> None:
        self._require_same_settings(output)
        inputs, done = self._inputs(), output.written.rows
        if done:
            if not (last := next(islice(inputs, done - 1, None), None)) or last.digest != output.written.inputs:
                raise InputError(
                    f"{output.path} was begun on other rows or other prompts than {self._source.name} now gives. "
                    + START_AGAIN
                )
            log.info("%s already has %d rows", output.path, done)
        if not (first := next(inputs, None)):
            if not done:
                raise InputError(f"{self._source.name} has no rows")
            return
        inputs = chain([first], inputs)
        with self._model.loaded(self._spec.model.dtype) as loaded, progress("Predicting", None, done) as advance:
            # Batches begin at the same rows after an interruption, so that even rounding is the same.
            while batch := list(islice(inputs, loaded.batch_rows)):
                predictions = iter(self._predictions(loaded, [item.prompt for item in batch if item.prompt]))
                absent = dict.fromkeys(self._added)
                rows = [item.record.value | (next(predictions) if item.prompt else absent) for item in batch]
                output.append(list(map(_line, rows)), batch[-1].digest)
                self._problems.update(item.problem for item in batch if item.problem)
                advance(len(batch))
        for problem, count in self._problems.items():
            log.warning("%d rows %s", count, problem)

    def _require_same_settings(self, output: PredictionsFile) -> None:
        origins, request = self._model.origins, self._request
        files = {
            f"{at}/{file.name}": file
            for at, origin in enumerate(origins)
            for file in (origin.iterdir() if isinstance(origin, Path) else ())
            if file.suffix in _MODEL_SUFFIXES
        }
        hashed = hash_files(files, output.written.model_files)
        commits = [origin for origin in origins if isinstance(origin, str)]
        settings = {
            "model": [commits, {name: file.sha256 for name, file in hashed.items()}],
            "model.dtype": self._spec.model.dtype,
            "model.imageProcessor": self._spec.model.image_processor,
            "--max-new-tokens": self._most,
            "--temperature": request.temperature,
            "--seed": request.seed,
        }
        output.require(settings, hashed)

    def _inputs(self) -> Iterator[_Input]:
        encoder, digest = self._encoder, hashlib.sha256()
        for record, example in encoder.reader.read(self._source, Cursor(), keep_rows=False):
            if taken := [name for name in self._added if name in record.value]:
                raise InputError(f"{record.where}: the row already has {taken[0]!r}. Rename that column")
            instructed = example and encoder.instructions.applied(example, encoder.instructions.first)
            prompt = encoder.encode([instructed])[0] if instructed else None
            problem = "have no prediction, since data.transform drops them"
            if prompt:
                prompt = replace(prompt, seed=derive_seed(self._request.seed, "predict", record.cursor.row))
                problem = f"were cut at data.maxLength ({encoder.max_length} tokens)" if prompt.cut else ""
            elif example:
                problem = f"have no prediction, since their prompts leave no room in {encoder.max_length} tokens"
            digest.update(_line(record.value) + b"%d\n" % (prompt.key if prompt else 0))
            yield _Input(record, prompt, problem, digest.hexdigest())

    def _predictions(self, loaded: LoadedModel, prompts: list[Row]) -> list[dict[str, Any]]:
        if labels := self._model.labels:
            return [
                {"prediction": labels[shares.argmax()], "scores": dict(zip(labels, shares.tolist(), strict=True))}
                for shares in loaded.probabilities(prompts)
            ]
        loaded.stop_as_served(reader := ReplyReader(loaded.source.tokenizer, loaded.source.template))
        replies = loaded.sample(prompts, Decoding(self._most, reader.stop_ids, self._request.temperature))
        self._problems.update(
            "have a reply that was cut short. See --max-new-tokens" for r in replies if reader.is_cut(r)
        )
        return [{"prediction": reader.text(reply)} for reply in replies]


def _line(row: dict[str, Any]) -> bytes:
    """Write a row as JSON. Half of a surrogate pair, which UTF-8 lacks, is written as JSON's own escape."""

    def as_text(value: object) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    return json.dumps(row, ensure_ascii=False, default=as_text).encode(errors="backslashreplace") + b"\n"
