"""The combinations of sections that cannot work."""

from kubetune_api.base import Rule

_NO_ADAPTER = "(has(self.adapter.type) ? self.adapter.type == 'none' : self.model.fromScratch && !has(self.relora))"
_MORA = "(has(self.adapter.type) && self.adapter.type == 'mora')"
_VALIDATES = "size(self.data.validation) > 0 || self.data.validationFraction > 0.0"
_ON_TEST = {"samples", "maxNewTokens", "lengths", "metrics", "metricRows", "require"}
_SCORES = "size(self.evaluation.metrics) > 0 || size(self.rewards) > 0"

COMBINATIONS = (
    Rule(
        "adapter.type",
        "with no adapter (type none, the default with model.fromScratch) the other adapter settings do not apply",
        f"!{_NO_ADAPTER} || self.adapter.rank == 16 && self.adapter.alpha == 32.0 && self.adapter.dropout == 0.0"
        " && !has(self.adapter.targetModules) && self.adapter.loraPlusRatio == 1.0 && !self.adapter.trainEmbeddings"
        " && !has(self.adapter.from)",
        lambda s: s.adapter_type != "none" or s.adapter.changed() <= {"type"},
    ),
    Rule(
        "model.quantization",
        "quantised weights cannot train: choose an adapter, or name what trains in model.train",
        f"self.model.quantization == 'none' || !{_NO_ADAPTER} || size(self.model.train) > 0",
        lambda s: s.model.quantization == "none" or s.adapter_type != "none" or s.model.train,
    ),
    Rule(
        "adapter.from",
        "an existing adapter means nothing on the random weights of model.fromScratch",
        "!has(self.adapter.from) || !self.model.fromScratch",
        lambda s: not (s.adapter.from_ and s.model.from_scratch),
    ),
    Rule(
        "relora",
        "relora merges an adapter and starts it again, which cannot be done with none or with adalora's pruning",
        "!has(self.relora) || !has(self.adapter.type) || !(self.adapter.type in ['none', 'adalora'])",
        lambda s: not s.relora or s.adapter.type not in ("none", "adalora"),
    ),
    Rule(
        "adapter.moraType",
        "under relora, moraType must be in the cycle: 1 to relora.moraTypes. Type 6 cannot be cycled",
        "!has(self.relora) || !has(self.adapter.moraType) || self.adapter.moraType <= self.relora.moraTypes",
        lambda s: not s.relora or (s.adapter.mora_type or 1) <= s.relora.mora_types,
    ),
    Rule(
        "relora.moraTypes",
        "moraTypes applies only to adapter.type mora",
        f"!has(self.relora) || self.relora.moraTypes == 2 || {_MORA}",
        lambda s: not s.relora or s.relora.mora_types == 2 or s.adapter.type == "mora",
    ),
    Rule(
        "training.warmupSteps",
        "the first warm-up must end by the first merge, at relora.every",
        "!has(self.relora) || !has(self.training.warmupSteps) || self.training.warmupSteps <= self.relora.every",
        lambda s: not s.relora or (s.training.warmup_steps or 0) <= s.relora.every,
    ),
    Rule(
        "export.merged",
        "nothing would be exported: adapter.type none leaves only a merged model",
        f"self.export.merged || !{_NO_ADAPTER}",
        lambda s: s.export.merged or s.adapter_type != "none",
    ),
    Rule(
        "evaluation",
        "there is nothing to evaluate: give data.validation or data.validationFraction",
        f"{_VALIDATES} || !has(self.evaluation.every) && !self.evaluation.beforeTraining"
        " && !has(self.evaluation.earlyStopping)"
        " && (size(self.data.test) > 0 || self.evaluation.samples == 0 && size(self.evaluation.lengths) == 0"
        " && size(self.evaluation.metrics) == 0 && size(self.evaluation.require) == 0"
        " && self.evaluation.metricRows == 256"
        " && (!has(self.evaluation.maxNewTokens) || self.evaluation.maxNewTokens == 64))",
        lambda s: (
            s.data.has_validation
            or s.evaluation.model_dump(exclude_defaults=True).keys()
            - ({"maxNewTokens"} if s.evaluation.max_new_tokens == 64 else set())
            <= (_ON_TEST if s.data.test else set())
        ),
    ),
    Rule(
        "evaluation.maxNewTokens",
        "maxNewTokens applies only to samples, metrics and rewards",
        f"self.evaluation.samples > 0 || {_SCORES}"
        " || !has(self.evaluation.maxNewTokens) || self.evaluation.maxNewTokens == 64",
        lambda s: s.evaluation.samples or s.scorers or s.evaluation.max_new_tokens in (None, 64),
    ),
    Rule(
        "evaluation.metricRows",
        "metricRows applies only to metrics and rewards",
        f"{_SCORES} || self.evaluation.metricRows == 256",
        lambda s: s.scorers or s.evaluation.metric_rows == 256,
    ),
    Rule(
        "training.maxSteps",
        "data.streaming needs training.maxSteps: a stream has no known length",
        "!self.data.streaming || has(self.training.maxSteps)",
        lambda s: not s.data.streaming or s.training.max_steps,
    ),
)
