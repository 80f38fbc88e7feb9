"""Imported once by the process from which every command under test is forked, which saves seconds on each."""

import gc

import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import kubetune.main  # noqa: F401
import kubetune_trainer.launch
import kubetune_trainer.preview
import kubetune_trainer.session  # noqa: F401

gc.freeze()
