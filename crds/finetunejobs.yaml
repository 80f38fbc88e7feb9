# Generated from api/kubetune_api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetunejobs.kubetune.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: kubetune.io
  names:
    kind: FineTuneJob
    plural: finetunejobs
    singular: finetunejob
    shortNames:
    - ftj
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Step
      type: string
      jsonPath: .status.display.step
    - name: Loss
      type: string
      jsonPath: .status.display.loss
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
    - name: ETA
      type: string
      jsonPath: .status.display.eta
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Run
      type: string
      jsonPath: .status.runId
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Fine-tunes a language model and leaves it on a volume, the same model whatever interrupts the job.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What to train, and how to run it.
            type: object
            required:
            - model
            - data
            x-kubernetes-validations:
            - rule: '!(has(self.adapter.type) ? self.adapter.type == ''none'' : self.model.fromScratch && !has(self.relora))
                || self.adapter.rank == 16 && self.adapter.alpha == 32.0 && self.adapter.dropout == 0.0 && !has(self.adapter.targetModules)
                && self.adapter.loraPlusRatio == 1.0 && !self.adapter.trainEmbeddings && !has(self.adapter.from)'
              message: with no adapter (type none, the default with model.fromScratch) the other adapter settings do not apply
              fieldPath: .adapter.type
            - rule: 'self.model.quantization == ''none'' || !(has(self.adapter.type) ? self.adapter.type == ''none'' : self.model.fromScratch
                && !has(self.relora)) || size(self.model.train) > 0'
              message: 'quantised weights cannot train: choose an adapter, or name what trains in model.train'
              fieldPath: .model.quantization
            - rule: '!has(self.adapter.from) || !self.model.fromScratch'
              message: an existing adapter means nothing on the random weights of model.fromScratch
              fieldPath: .adapter.from
            - rule: '!has(self.relora) || !has(self.adapter.type) || !(self.adapter.type in [''none'', ''adalora''])'
              message: relora merges an adapter and starts it again, which cannot be done with none or with adalora's pruning
              fieldPath: .relora
            - rule: '!has(self.relora) || !has(self.adapter.moraType) || self.adapter.moraType <= self.relora.moraTypes'
              message: 'under relora, moraType must be in the cycle: 1 to relora.moraTypes. Type 6 cannot be cycled'
              fieldPath: .adapter.moraType
            - rule: '!has(self.relora) || self.relora.moraTypes == 2 || (has(self.adapter.type) && self.adapter.type == ''mora'')'
              message: moraTypes applies only to adapter.type mora
              fieldPath: .relora.moraTypes
            - rule: '!has(self.relora) || !has(self.training.warmupSteps) || self.training.warmupSteps <= self.relora.every'
              message: the first warm-up must end by the first merge, at relora.every
              fieldPath: .training.warmupSteps
            - rule: 'self.export.merged || !(has(self.adapter.type) ? self.adapter.type == ''none'' : self.model.fromScratch
                && !has(self.relora))'
              message: 'nothing would be exported: adapter.type none leaves only a merged model'
              fieldPath: .export.merged
            - rule: size(self.data.validation) > 0 || self.data.validationFraction > 0.0 || !has(self.evaluation.every) &&
                !self.evaluation.beforeTraining && !has(self.evaluation.earlyStopping) && (size(self.data.test) > 0 || self.evaluation.samples
                == 0 && size(self.evaluation.lengths) == 0 && size(self.evaluation.metrics) == 0 && size(self.evaluation.require)
                == 0 && self.evaluation.metricRows == 256 && (!has(self.evaluation.maxNewTokens) || self.evaluation.maxNewTokens
                == 64))
              message: 'there is nothing to evaluate: give data.validation or data.validationFraction'
              fieldPath: .evaluation
            - rule: self.evaluation.samples > 0 || size(self.evaluation.metrics) > 0 || size(self.rewards) > 0 || !has(self.evaluation.maxNewTokens)
                || self.evaluation.maxNewTokens == 64
              message: maxNewTokens applies only to samples, metrics and rewards
              fieldPath: .evaluation.maxNewTokens
            - rule: size(self.evaluation.metrics) > 0 || size(self.rewards) > 0 || self.evaluation.metricRows == 256
              message: metricRows applies only to metrics and rewards
              fieldPath: .evaluation.metricRows
            - rule: '!self.data.streaming || has(self.training.maxSteps)'
              message: 'data.streaming needs training.maxSteps: a stream has no known length'
              fieldPath: .training.maxSteps
            - rule: self.task in ['sft', 'dpo', 'ga', 'npo', 'kto'] || !has(self.model.visionEncoder)
              message: applies only to task sft, dpo, ga, npo, kto
              fieldPath: .model.visionEncoder
            - rule: self.task in ['sft', 'pretrain', 'classify', 'ga', 'distill'] || self.adapter.dropout == 0.0
              message: 'applies only to task sft, pretrain, classify, ga, distill: the others train with dropout off'
              fieldPath: .adapter.dropout
            - rule: self.task in ['sft', 'dpo', 'ga', 'npo', 'kto', 'grpo', 'distill', 'pretrain'] || self.data.template ==
                'auto'
              message: applies only to task sft, dpo, ga, npo, kto, grpo, distill, pretrain
              fieldPath: .data.template
            - rule: self.task in ['sft', 'dpo', 'ga', 'npo', 'kto', 'grpo', 'distill', 'pretrain'] || !has(self.data.chatTemplate)
              message: applies only to task sft, dpo, ga, npo, kto, grpo, distill, pretrain
              fieldPath: .data.chatTemplate
            - rule: self.task in ['sft', 'dpo', 'ga', 'npo', 'kto', 'grpo', 'distill', 'classify'] || !has(self.data.instruction)
              message: applies only to task sft, dpo, ga, npo, kto, grpo, distill, classify
              fieldPath: .data.instruction
            - rule: self.task in ['sft', 'dpo', 'ga', 'npo', 'kto', 'grpo', 'distill', 'classify'] || !has(self.data.instructionFile)
              message: applies only to task sft, dpo, ga, npo, kto, grpo, distill, classify
              fieldPath: .data.instructionFile
            - rule: self.task in ['sft', 'ga', 'npo'] || self.data.trainOnPrompt == false
              message: applies only to task sft, ga, npo
              fieldPath: .data.trainOnPrompt
            - rule: self.task in ['sft', 'pretrain', 'classify'] || self.training.labelSmoothing == 0.0
              message: applies only to task sft, pretrain, classify
              fieldPath: .training.labelSmoothing
            - rule: self.task in ['dpo'] || self.training.preferenceLoss == 'sigmoid'
              message: applies only to task dpo
              fieldPath: .training.preferenceLoss
            - rule: self.task in ['kto'] || self.training.desirableWeight == 1.0
              message: applies only to task kto
              fieldPath: .training.desirableWeight
            - rule: self.task in ['kto'] || self.training.undesirableWeight == 1.0
              message: applies only to task kto
              fieldPath: .training.undesirableWeight
            - rule: self.task in ['distill'] || self.training.divergence == 'forward'
              message: applies only to task distill
              fieldPath: .training.divergence
            - rule: self.task in ['distill'] || self.training.temperature == 1.0
              message: applies only to task distill. Replies are drawn at sampling.temperature
              fieldPath: .training.temperature
            - rule: self.task in ['distill'] || self.training.onPolicyRatio == 0.0
              message: applies only to task distill
              fieldPath: .training.onPolicyRatio
            - rule: self.task in ['grpo'] || self.sampling.generations == 8
              message: applies only to task grpo
              fieldPath: .sampling.generations
            - rule: self.task in ['sft', 'dpo', 'ga', 'npo', 'kto', 'grpo', 'distill'] || size(self.evaluation.metrics) ==
                0
              message: applies only to task sft, dpo, ga, npo, kto, grpo, distill
              fieldPath: .evaluation.metrics
            - rule: self.task in ['ga', 'npo'] || self.training.retainWeight == 1.0
              message: applies only to task ga, npo
              fieldPath: .training.retainWeight
            - rule: self.task in ['sft', 'dpo', 'ga', 'npo', 'kto', 'grpo', 'distill', 'pretrain'] || self.evaluation.samples
                == 0
              message: applies only to task sft, dpo, ga, npo, kto, grpo, distill, pretrain
              fieldPath: .evaluation.samples
            - rule: self.task in ['pretrain'] || size(self.evaluation.lengths) == 0
              message: applies only to task pretrain
              fieldPath: .evaluation.lengths
            - rule: self.task != 'ga' || !has(self.evaluation.earlyStopping) || self.evaluation.earlyStopping.metric != 'loss'
              message: 'under task ga it must follow a metric: the loss has no floor'
              fieldPath: .evaluation.earlyStopping
            - rule: '!has(self.training.beta) || self.training.beta == 0.1 || self.task == ''grpo'' || self.task in [''dpo'',
                ''npo'', ''kto'', ''grpo''] && self.training.beta > 0.0'
              message: applies only to task dpo, npo, kto, grpo, and only grpo takes 0
              fieldPath: .training.beta
            - rule: self.task != 'kto' || self.training.batchSize > 1
              message: 'task kto needs at least 2: its baseline gives each prompt the reply of another row of the step'
              fieldPath: .training.batchSize
            - rule: (size(self.rewards) > 0) == (self.task == 'grpo')
              message: task grpo needs rewards, and no other task takes them
              fieldPath: .rewards
            - rule: has(self.teacher) == (self.task == 'distill')
              message: task distill needs a teacher, and no other task takes one
              fieldPath: .teacher
            - rule: self.task == 'grpo' || self.training.onPolicyRatio > 0.0 || self.sampling.temperature == 1.0 && self.sampling.topP
                == 1.0 && self.sampling.maxNewTokens == 512
              message: applies only to task grpo, and to distill with a training.onPolicyRatio
              fieldPath: .sampling
            - rule: (!has(self.data.columns.prompt) || self.task in ['sft', 'dpo', 'ga', 'npo', 'kto', 'grpo', 'distill',
                'pretrain']) && (!has(self.data.columns.completion) || self.task in ['sft', 'pretrain', 'ga', 'npo', 'kto',
                'grpo', 'distill']) && (!has(self.data.columns.messages) || self.task in ['sft', 'pretrain', 'ga', 'npo',
                'kto', 'grpo', 'distill']) && (!has(self.data.columns.text) || self.task in ['sft', 'pretrain', 'ga', 'npo',
                'distill', 'classify']) && (!has(self.data.columns.chosen) || self.task in ['dpo']) && (!has(self.data.columns.rejected)
                || self.task in ['dpo']) && (!has(self.data.columns.label) || self.task in ['classify', 'kto']) && (!has(self.data.columns.forget)
                || self.task in ['ga', 'npo']) && (!has(self.data.columns.image) || self.task in ['sft', 'dpo', 'ga', 'npo',
                'kto']) && self.data.train.all(s, !has(s.columns) || (!has(s.columns.prompt) || self.task in ['sft', 'dpo',
                'ga', 'npo', 'kto', 'grpo', 'distill', 'pretrain']) && (!has(s.columns.completion) || self.task in ['sft',
                'pretrain', 'ga', 'npo', 'kto', 'grpo', 'distill']) && (!has(s.columns.messages) || self.task in ['sft', 'pretrain',
                'ga', 'npo', 'kto', 'grpo', 'distill']) && (!has(s.columns.text) || self.task in ['sft', 'pretrain', 'ga',
                'npo', 'distill', 'classify']) && (!has(s.columns.chosen) || self.task in ['dpo']) && (!has(s.columns.rejected)
                || self.task in ['dpo']) && (!has(s.columns.label) || self.task in ['classify', 'kto']) && (!has(s.columns.forget)
                || self.task in ['ga', 'npo']) && (!has(s.columns.image) || self.task in ['sft', 'dpo', 'ga', 'npo', 'kto']))
                && self.data.validation.all(s, !has(s.columns) || (!has(s.columns.prompt) || self.task in ['sft', 'dpo', 'ga',
                'npo', 'kto', 'grpo', 'distill', 'pretrain']) && (!has(s.columns.completion) || self.task in ['sft', 'pretrain',
                'ga', 'npo', 'kto', 'grpo', 'distill']) && (!has(s.columns.messages) || self.task in ['sft', 'pretrain', 'ga',
                'npo', 'kto', 'grpo', 'distill']) && (!has(s.columns.text) || self.task in ['sft', 'pretrain', 'ga', 'npo',
                'distill', 'classify']) && (!has(s.columns.chosen) || self.task in ['dpo']) && (!has(s.columns.rejected) ||
                self.task in ['dpo']) && (!has(s.columns.label) || self.task in ['classify', 'kto']) && (!has(s.columns.forget)
                || self.task in ['ga', 'npo']) && (!has(s.columns.image) || self.task in ['sft', 'dpo', 'ga', 'npo', 'kto']))
                && self.data.test.all(s, !has(s.columns) || (!has(s.columns.prompt) || self.task in ['sft', 'dpo', 'ga', 'npo',
                'kto', 'grpo', 'distill', 'pretrain']) && (!has(s.columns.completion) || self.task in ['sft', 'pretrain',
                'ga', 'npo', 'kto', 'grpo', 'distill']) && (!has(s.columns.messages) || self.task in ['sft', 'pretrain', 'ga',
                'npo', 'kto', 'grpo', 'distill']) && (!has(s.columns.text) || self.task in ['sft', 'pretrain', 'ga', 'npo',
                'distill', 'classify']) && (!has(s.columns.chosen) || self.task in ['dpo']) && (!has(s.columns.rejected) ||
                self.task in ['dpo']) && (!has(s.columns.label) || self.task in ['classify', 'kto']) && (!has(s.columns.forget)
                || self.task in ['ga', 'npo']) && (!has(s.columns.image) || self.task in ['sft', 'dpo', 'ga', 'npo', 'kto']))
              message: 'the task does not read a column that is named: chosen and rejected are for dpo, label is for classify
                and kto, forget is for ga and npo'
              fieldPath: .data.columns
            - rule: self.model.quantization == 'none' || !(self.runtime.strategy == 'deepspeed' && self.runtime.deepspeed.stage
                == 3)
              message: ZeRO stage 3 cannot split a packed weight between processes. Use fsdp, which can, or a lower stage
              fieldPath: .model.quantization
            - rule: self.training.optimizer != 'adamw8bit' || self.runtime.strategy in ['auto', 'ddp']
              message: adamw8bit packs its state in blocks that fsdp and deepspeed would cut through. Use adamw, which they
                split
              fieldPath: .training.optimizer
            - rule: '!(self.runtime.strategy == ''deepspeed'' && has(self.adapter.type) && self.adapter.type == ''adalora'')'
              message: adalora prunes by each layer's whole gradient after the update, when deepspeed has freed it. Use fsdp
              fieldPath: .adapter.type
            - rule: '!(self.runtime.strategy == ''deepspeed'' && self.model.dtype == ''float16'')'
              message: deepspeed scales the loss only for trained weights in float16, and these stay in float32. Use fsdp
              fieldPath: .model.dtype
            properties:
              task:
                description: 'What to train for: supervised fine-tuning, pretraining, classification, preferences in pairs
                  (dpo) or single (kto), unlearning (ga, npo), reinforcement learning on rewards (grpo), or distillation from
                  a teacher.'
                type: string
                enum:
                - sft
                - pretrain
                - classify
                - dpo
                - ga
                - npo
                - kto
                - grpo
                - distill
                default: sft
              model:
                description: The model to start from.
                type: object
                x-kubernetes-validations:
                - rule: has(self.name) != has(self.fromJob)
                  message: give either name or fromJob
                  fieldPath: .name
                - rule: '!has(self.fromJob) || self.revision.matches(''^(main|[0-9a-f]{10}(-[0-9a-f]{10})?([.][0-9a-f]{10})?)$'')'
                  message: with fromJob, revision is a whole RUN_ID or RUN_ID.DIGEST of that job
                  fieldPath: .revision
                - rule: self.specialTokens.all(role, role in ['bos_token', 'eos_token', 'pad_token', 'unk_token', 'sep_token',
                    'cls_token', 'mask_token'])
                  message: the roles are bos_token, eos_token, pad_token, unk_token, sep_token, cls_token, mask_token
                  fieldPath: .specialTokens
                - rule: '!has(self.name) || !(self.name in [''llama-250m'', ''llama-1b'']) || self.fromScratch && has(self.tokenizer)'
                  message: 'llama-250m and llama-1b are configs alone: they need fromScratch and a tokenizer'
                  fieldPath: .name
                - rule: '!has(self.ropeScaling) || !has(self.positions) || self.positions in [''rope'', ''bipe-rope'']'
                  message: alibi and bipe-alibi positions have no RoPE to scale
                  fieldPath: .ropeScaling
                properties:
                  name:
                    description: A Hub id or a folder. With fromScratch also a config file, llama-250m or llama-1b.
                    type: string
                    minLength: 1
                    maxLength: 4096
                  fromJob:
                    description: 'In place of name: the model that the FineTuneJob of this name exports, in the same namespace,
                      or under runs/NAME/ on one machine. When that job has a new model, this one starts a new run.'
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                  revision:
                    description: A branch, tag or commit on the Hub. It is pinned to a commit at the first start. With fromJob,
                      the RUN_ID or RUN_ID.DIGEST of that job to stay on.
                    type: string
                    minLength: 1
                    maxLength: 256
                    default: main
                  tokenizer:
                    description: 'A Hub id or a folder. Default: model.name.'
                    type: string
                    minLength: 1
                    maxLength: 4096
                  visionEncoder:
                    description: An image encoder, as a Hub id or a folder. It is joined to the language model model.name
                      by a new projector.
                    type: string
                    minLength: 1
                    maxLength: 4096
                  imageProcessor:
                    description: 'Overrides of a vision-language model''s image settings, such as {do_image_splitting: false}.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                  fromScratch:
                    description: Start from random weights, with the tokenizer's vocabulary.
                    type: boolean
                    default: false
                  config:
                    description: 'Overrides of the model''s config, such as {attention_dropout: 0.1}.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                  dtype:
                    description: The type of frozen weights and of the arithmetic; trained weights and optimizer state stay
                      in float32. auto is bfloat16 where the hardware does it natively, and float16 on a T4 or V100 unless
                      the model overflows it. float16 scales the loss.
                    type: string
                    enum:
                    - auto
                    - float32
                    - bfloat16
                    - float16
                    default: auto
                  quantization:
                    description: Hold the frozen linear layers and experts, but for the head and routers, in 4 bits (double
                      quantised) or in 8.
                    type: string
                    enum:
                    - none
                    - nf4
                    - int8
                    default: none
                  positions:
                    description: 'How positions are encoded. Default: as the model has them. A change needs fromScratch and
                      a Llama config.'
                    type: string
                    enum:
                    - rope
                    - alibi
                    - bipe-rope
                    - bipe-alibi
                  ropeScaling:
                    description: Stretch the model's RoPE over longer inputs.
                    type: object
                    required:
                    - type
                    - factor
                    properties:
                      type:
                        description: linear slows every frequency, yarn only the slow ones, and dynamic acts only past the
                          trained length.
                        type: string
                        enum:
                        - linear
                        - dynamic
                        - yarn
                      factor:
                        description: The new length, as a multiple of the trained one.
                        type: number
                        maximum: 1024
                        minimum: 1
                        exclusiveMinimum: true
                  specialTokens:
                    description: 'Tokens by role, such as {pad_token: "<pad>"}. The embedding rows of new ones are trained
                      and exported.'
                    type: object
                    additionalProperties:
                      type: string
                      minLength: 1
                      maxLength: 256
                    maxProperties: 16
                    default: {}
                  extraTokens:
                    description: Ordinary tokens to add. Their embedding rows are trained and exported.
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 256
                    maxItems: 4096
                    default: []
                  weights:
                    description: A safetensors file, or a folder of them, to load over the model. A key that matches nothing
                      is an error.
                    type: string
                    minLength: 1
                    maxLength: 4096
                  train:
                    description: Parts of parameter names to train in full. With no adapter, these alone train.
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 256
                    maxItems: 256
                    default: []
                  freeze:
                    description: Parts of parameter names not to train, the adapter's included. It wins over train.
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 256
                    maxItems: 256
                    default: []
                  trustRemoteCode:
                    description: Run the Python code that comes with the model.
                    type: boolean
                    default: false
              adapter:
                description: What is trained.
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.moraType) || has(self.type) && self.type == ''mora'''
                  message: moraType applies only to type mora
                  fieldPath: .moraType
                - rule: self.loraPlusRatio == 1.0 || !has(self.type) || self.type != 'mora'
                  message: LoRA+ needs a B matrix, which mora does not have
                  fieldPath: .loraPlusRatio
                - rule: has(self.type) && self.type == 'adalora' || self.adaloraEvery == 1 && !has(self.adaloraInitialRank)
                    && !has(self.adaloraWarmupSteps) && !has(self.adaloraFinalSteps)
                  message: the adalora settings apply only to type adalora
                  fieldPath: .type
                - rule: '!has(self.adaloraInitialRank) || self.adaloraInitialRank > self.rank'
                  message: adaloraInitialRank must be greater than rank, or there is nothing to prune
                  fieldPath: .adaloraInitialRank
                default:
                  rank: 16
                  alpha: 32.0
                  dropout: 0.0
                  loraPlusRatio: 1.0
                  trainEmbeddings: false
                  adaloraEvery: 1
                properties:
                  type:
                    description: 'The kind of adapter. none trains the model''s own weights. Default: lora, but none with
                      model.fromScratch unless relora is set.'
                    type: string
                    enum:
                    - lora
                    - dora
                    - adalora
                    - asymmetric
                    - mora
                    - none
                  rank:
                    description: 'The rank of the update to each layer: for adalora the mean after pruning, for mora that
                      of a LoRA of its size.'
                    type: integer
                    maximum: 16384
                    minimum: 1
                    default: 16
                  alpha:
                    description: The update is scaled by alpha / rank. mora has no scale.
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                    default: 32
                  dropout:
                    description: Dropout on the adapter's input. Q, K and V share one mask, and so do gate and up.
                    type: number
                    minimum: 0
                    maximum: 1
                    exclusiveMaximum: true
                    default: 0
                  targetModules:
                    description: 'The layers to adapt, by the end of their names, such as q_proj. Default: fused experts and
                      every linear layer, but not the head or a router.'
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 256
                    minItems: 1
                    maxItems: 1024
                  moraType:
                    description: 'How mora compresses and expands. Default: 6, or 1 under relora.'
                    type: integer
                    enum:
                    - 1
                    - 2
                    - 3
                    - 4
                    - 6
                  loraPlusRatio:
                    description: The learning rate of B, as a multiple of the job's.
                    type: number
                    minimum: 1
                    default: 1
                  trainEmbeddings:
                    description: Also train the input embeddings, the head and every norm.
                    type: boolean
                    default: false
                  from:
                    description: 'An adapter to continue: a folder or a Hub id. Its rank, alpha and targetModules replace
                      the defaults.'
                    type: string
                    minLength: 1
                    maxLength: 4096
                  adaloraInitialRank:
                    description: 'The rank that adalora prunes from. Default: 1.5 times rank, rounded up.'
                    type: integer
                    maximum: 32768
                    minimum: 2
                  adaloraWarmupSteps:
                    description: 'Steps before adalora starts to prune. Default: a tenth of all steps.'
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                  adaloraFinalSteps:
                    description: 'Steps at the end in which the ranks are fixed. Default: a fifth of all steps.'
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                  adaloraEvery:
                    description: Steps between prunings.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                    default: 1
              relora:
                description: Merge the adapter into the base at intervals, and start it again.
                type: object
                required:
                - every
                x-kubernetes-validations:
                - rule: '!has(self.warmupSteps) || self.warmupSteps < self.every'
                  message: the re-warm must be shorter than every
                  fieldPath: .warmupSteps
                properties:
                  every:
                    description: Steps between merges. With adapter.type mora this is ReMoRA.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  warmupSteps:
                    description: 'Steps over which the learning rate rises from 0 after each merge. Default: a tenth of every.'
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                  schedule:
                    description: jagged is one training.schedule with a notch at each merge; its floor is 0.1 unless minLearningRateRatio
                      is set. rewarm starts the schedule again after each merge, from where it had come to.
                    type: string
                    enum:
                    - jagged
                    - rewarm
                    default: jagged
                  resetOptimizer:
                    description: Whose optimizer state a merge drops.
                    type: string
                    enum:
                    - adapter
                    - all
                    - none
                    default: adapter
                  moraTypes:
                    description: ReMoRA cycles through types 1 to 2, or 1 to 4.
                    type: integer
                    enum:
                    - 2
                    - 4
                    default: 2
              data:
                description: The rows, and how they become tokens.
                type: object
                required:
                - train
                x-kubernetes-validations:
                - rule: '!has(self.chatTemplate) || self.template in [''auto'', ''chat'']'
                  message: chatTemplate takes the place of the tokenizer's chat template, so template must be auto or chat
                  fieldPath: .chatTemplate
                - rule: size(self.validation) == 0 || self.validationFraction == 0.0
                  message: give either validation or validationFraction
                  fieldPath: .validationFraction
                - rule: self.testFraction == 0.0 || size(self.test) == 0 && (size(self.validation) > 0 || self.validationFraction
                    > 0.0)
                  message: 'testFraction is a share of the validation rows: it needs those, and takes the place of test'
                  fieldPath: .testFraction
                - rule: self.validation.all(s, s.ratio == 1.0) && self.test.all(s, s.ratio == 1.0)
                  message: 'ratio applies only to train: evaluation counts each row once'
                  fieldPath: .validation
                - rule: '!has(self.instruction) || !has(self.instructionFile)'
                  message: give either instruction or instructionFile
                  fieldPath: .instructionFile
                - rule: '!self.streaming || self.validationFraction == 0.0'
                  message: 'a stream has no known length to take validationFraction of: list sources under validation'
                  fieldPath: .streaming
                - rule: self.shuffleBuffer == 5000 || self.streaming && self.shuffle
                  message: shuffleBuffer applies only with streaming and shuffle
                  fieldPath: .shuffleBuffer
                properties:
                  train:
                    description: The sources to train on.
                    type: array
                    items:
                      type: object
                      x-kubernetes-validations:
                      - rule: '(has(self.path) ? 1 : 0) + (has(self.dataset) ? 1 : 0) + (has(self.source) ? 1 : 0) == 1 &&
                          has(self.source) == has(self.target)'
                        message: give exactly one of path, dataset, and source with target
                        fieldPath: .path
                      - rule: has(self.dataset) || !has(self.subset) && self.split == 'train' && self.revision == 'main'
                        message: subset, split and revision apply only to a Hub dataset
                        fieldPath: .dataset
                      - rule: '!has(self.source) || !has(self.columns)'
                        message: the files source and target have no columns
                        fieldPath: .columns
                      - rule: has(self.path) || self.documents == 'paragraphs'
                        message: documents applies only to a path of text files
                        fieldPath: .documents
                      - rule: '!has(self.dataset) || self.encoding == ''utf-8'''
                        message: encoding applies only to files, not to a Hub dataset
                        fieldPath: .encoding
                      - rule: has(self.path) || !has(self.sheet)
                        message: sheet applies only to a path of .xlsx files
                        fieldPath: .sheet
                      - rule: '!(has(self.path) && self.path.matches(''^..://[^/]*[:@]'')) && !(has(self.source) && self.source.matches(''^..://[^/]*[:@]''))
                          && !(has(self.target) && self.target.matches(''^..://[^/]*[:@]''))'
                        message: 'a URL may not hold credentials: set the AWS_, GOOGLE_ or AZURE_ variables'
                        fieldPath: .path
                      properties:
                        path:
                          description: A JSONL, JSON, CSV, TSV, xlsx, Parquet or text file, a glob of such files, or a save_to_disk
                            folder. It may be an s3://, gs:// or az:// URL.
                          type: string
                          minLength: 1
                          maxLength: 4096
                        dataset:
                          description: The id of a dataset on the Hub.
                          type: string
                          minLength: 1
                          maxLength: 256
                        subset:
                          description: The Hub dataset's configuration.
                          type: string
                          minLength: 1
                          maxLength: 256
                        split:
                          description: The Hub dataset's split.
                          type: string
                          minLength: 1
                          maxLength: 256
                          default: train
                        revision:
                          description: The Hub dataset's branch, tag or commit. It is pinned to a commit at the first start.
                          type: string
                          minLength: 1
                          maxLength: 256
                          default: main
                        source:
                          description: A text file with a prompt on each line.
                          type: string
                          minLength: 1
                          maxLength: 4096
                        target:
                          description: A text file with the completion of each line of source.
                          type: string
                          minLength: 1
                          maxLength: 4096
                        documents:
                          description: What a row of a text file is. Blank lines separate paragraphs.
                          type: string
                          enum:
                          - paragraphs
                          - lines
                          - files
                          default: paragraphs
                        encoding:
                          description: 'The encoding of JSON, CSV, TSV and text files: any Python codec, such as cp1252 or
                            utf-16.'
                          type: string
                          minLength: 1
                          maxLength: 256
                          default: utf-8
                        sheet:
                          description: 'The name of the sheet to read in an .xlsx file. Default: the only one that is not
                            empty.'
                          type: string
                          minLength: 1
                          maxLength: 256
                        ratio:
                          description: 'How many times over this source enters the training mix: 0.5 is half of its rows.'
                          type: number
                          maximum: 1000
                          minimum: 0
                          exclusiveMinimum: true
                          default: 1
                        maxRows:
                          description: Read only the first rows.
                          type: integer
                          maximum: 2147483647
                          minimum: 1
                        columns:
                          description: This source's columns, in place of data.columns.
                          type: object
                          x-kubernetes-validations:
                          - rule: '!has(self.messages) || !has(self.prompt) && !has(self.completion)'
                            message: give either messages, or prompt and completion
                            fieldPath: .messages
                          - rule: '!has(self.text) || !has(self.messages) && !has(self.prompt) && !has(self.completion)'
                            message: give either text, or the columns of a conversation
                            fieldPath: .text
                          properties:
                            prompt:
                              description: The column that holds the prompt.
                              type: string
                              minLength: 1
                              maxLength: 256
                            completion:
                              description: The column that holds the text to learn.
                              type: string
                              minLength: 1
                              maxLength: 256
                            messages:
                              description: 'The column that holds a conversation: a list of role and content.'
                              type: string
                              minLength: 1
                              maxLength: 256
                            text:
                              description: The column that holds a document, or the text to classify.
                              type: string
                              minLength: 1
                              maxLength: 256
                            chosen:
                              description: The column that holds the better reply, for dpo.
                              type: string
                              minLength: 1
                              maxLength: 256
                            rejected:
                              description: The column that holds the worse reply, for dpo.
                              type: string
                              minLength: 1
                              maxLength: 256
                            label:
                              description: The column that holds the class, for classify.
                              type: string
                              minLength: 1
                              maxLength: 256
                            forget:
                              description: The column that is true for rows to forget and false for rows to retain, for ga
                                and npo.
                              type: string
                              minLength: 1
                              maxLength: 256
                            image:
                              description: 'The column that holds an image or a list of them: paths from the data file''s
                                folder, or embedded.'
                              type: string
                              minLength: 1
                              maxLength: 256
                    minItems: 1
                    maxItems: 256
                  validation:
                    description: The sources to evaluate on while training.
                    type: array
                    items:
                      type: object
                      x-kubernetes-validations:
                      - rule: '(has(self.path) ? 1 : 0) + (has(self.dataset) ? 1 : 0) + (has(self.source) ? 1 : 0) == 1 &&
                          has(self.source) == has(self.target)'
                        message: give exactly one of path, dataset, and source with target
                        fieldPath: .path
                      - rule: has(self.dataset) || !has(self.subset) && self.split == 'train' && self.revision == 'main'
                        message: subset, split and revision apply only to a Hub dataset
                        fieldPath: .dataset
                      - rule: '!has(self.source) || !has(self.columns)'
                        message: the files source and target have no columns
                        fieldPath: .columns
                      - rule: has(self.path) || self.documents == 'paragraphs'
                        message: documents applies only to a path of text files
                        fieldPath: .documents
                      - rule: '!has(self.dataset) || self.encoding == ''utf-8'''
                        message: encoding applies only to files, not to a Hub dataset
                        fieldPath: .encoding
                      - rule: has(self.path) || !has(self.sheet)
                        message: sheet applies only to a path of .xlsx files
                        fieldPath: .sheet
                      - rule: '!(has(self.path) && self.path.matches(''^..://[^/]*[:@]'')) && !(has(self.source) && self.source.matches(''^..://[^/]*[:@]''))
                          && !(has(self.target) && self.target.matches(''^..://[^/]*[:@]''))'
                        message: 'a URL may not hold credentials: set the AWS_, GOOGLE_ or AZURE_ variables'
                        fieldPath: .path
                      properties:
                        path:
                          description: A JSONL, JSON, CSV, TSV, xlsx, Parquet or text file, a glob of such files, or a save_to_disk
                            folder. It may be an s3://, gs:// or az:// URL.
                          type: string
                          minLength: 1
                          maxLength: 4096
                        dataset:
                          description: The id of a dataset on the Hub.
                          type: string
                          minLength: 1
                          maxLength: 256
                        subset:
                          description: The Hub dataset's configuration.
                          type: string
                          minLength: 1
                          maxLength: 256
                        split:
                          description: The Hub dataset's split.
                          type: string
                          minLength: 1
                          maxLength: 256
                          default: train
                        revision:
                          description: The Hub dataset's branch, tag or commit. It is pinned to a commit at the first start.
                          type: string
                          minLength: 1
                          maxLength: 256
                          default: main
                        source:
                          description: A text file with a prompt on each line.
                          type: string
                          minLength: 1
                          maxLength: 4096
                        target:
                          description: A text file with the completion of each line of source.
                          type: string
                          minLength: 1
                          maxLength: 4096
                        documents:
                          description: What a row of a text file is. Blank lines separate paragraphs.
                          type: string
                          enum:
                          - paragraphs
                          - lines
                          - files
                          default: paragraphs
                        encoding:
                          description: 'The encoding of JSON, CSV, TSV and text files: any Python codec, such as cp1252 or
                            utf-16.'
                          type: string
                          minLength: 1
                          maxLength: 256
                          default: utf-8
                        sheet:
                          description: 'The name of the sheet to read in an .xlsx file. Default: the only one that is not
                            empty.'
                          type: string
                          minLength: 1
                          maxLength: 256
                        ratio:
                          description: 'How many times over this source enters the training mix: 0.5 is half of its rows.'
                          type: number
                          maximum: 1000
                          minimum: 0
                          exclusiveMinimum: true
                          default: 1
                        maxRows:
                          description: Read only the first rows.
                          type: integer
                          maximum: 2147483647
                          minimum: 1
                        columns:
                          description: This source's columns, in place of data.columns.
                          type: object
                          x-kubernetes-validations:
                          - rule: '!has(self.messages) || !has(self.prompt) && !has(self.completion)'
                            message: give either messages, or prompt and completion
                            fieldPath: .messages
                          - rule: '!has(self.text) || !has(self.messages) && !has(self.prompt) && !has(self.completion)'
                            message: give either text, or the columns of a conversation
                            fieldPath: .text
                          properties:
                            prompt:
                              description: The column that holds the prompt.
                              type: string
                              minLength: 1
                              maxLength: 256
                            completion:
                              description: The column that holds the text to learn.
                              type: string
                              minLength: 1
                              maxLength: 256
                            messages:
                              description: 'The column that holds a conversation: a list of role and content.'
                              type: string
                              minLength: 1
                              maxLength: 256
                            text:
                              description: The column that holds a document, or the text to classify.
                              type: string
                              minLength: 1
                              maxLength: 256
                            chosen:
                              description: The column that holds the better reply, for dpo.
                              type: string
                              minLength: 1
                              maxLength: 256
                            rejected:
                              description: The column that holds the worse reply, for dpo.
                              type: string
                              minLength: 1
                              maxLength: 256
                            label:
                              description: The column that holds the class, for classify.
                              type: string
                              minLength: 1
                              maxLength: 256
                            forget:
                              description: The column that is true for rows to forget and false for rows to retain, for ga
                                and npo.
                              type: string
                              minLength: 1
                              maxLength: 256
                            image:
                              description: 'The column that holds an image or a list of them: paths from the data file''s
                                folder, or embedded.'
                              type: string
                              minLength: 1
                              maxLength: 256
                    maxItems: 256
                    default: []
                  validationFraction:
                    description: The share of the training rows to hold out for validation, drawn from the seed.
                    type: number
                    minimum: 0
                    maximum: 1
                    exclusiveMaximum: true
                    default: 0
                  test:
                    description: The sources to evaluate the exported model on, once, at the end.
                    type: array
                    items:
                      type: object
                      x-kubernetes-validations:
                      - rule: '(has(self.path) ? 1 : 0) + (has(self.dataset) ? 1 : 0) + (has(self.source) ? 1 : 0) == 1 &&
                          has(self.source) == has(self.target)'
                        message: give exactly one of path, dataset, and source with target
                        fieldPath: .path
                      - rule: has(self.dataset) || !has(self.subset) && self.split == 'train' && self.revision == 'main'
                        message: subset, split and revision apply only to a Hub dataset
                        fieldPath: .dataset
                      - rule: '!has(self.source) || !has(self.columns)'
                        message: the files source and target have no columns
                        fieldPath: .columns
                      - rule: has(self.path) || self.documents == 'paragraphs'
                        message: documents applies only to a path of text files
                        fieldPath: .documents
                      - rule: '!has(self.dataset) || self.encoding == ''utf-8'''
                        message: encoding applies only to files, not to a Hub dataset
                        fieldPath: .encoding
                      - rule: has(self.path) || !has(self.sheet)
                        message: sheet applies only to a path of .xlsx files
                        fieldPath: .sheet
                      - rule: '!(has(self.path) && self.path.matches(''^..://[^/]*[:@]'')) && !(has(self.source) && self.source.matches(''^..://[^/]*[:@]''))
                          && !(has(self.target) && self.target.matches(''^..://[^/]*[:@]''))'
                        message: 'a URL may not hold credentials: set the AWS_, GOOGLE_ or AZURE_ variables'
                        fieldPath: .path
                      properties:
                        path:
                          description: A JSONL, JSON, CSV, TSV, xlsx, Parquet or text file, a glob of such files, or a save_to_disk
                            folder. It may be an s3://, gs:// or az:// URL.
                          type: string
                          minLength: 1
                          maxLength: 4096
                        dataset:
                          description: The id of a dataset on the Hub.
                          type: string
                          minLength: 1
                          maxLength: 256
                        subset:
                          description: The Hub dataset's configuration.
                          type: string
                          minLength: 1
                          maxLength: 256
                        split:
                          description: The Hub dataset's split.
                          type: string
                          minLength: 1
                          maxLength: 256
                          default: train
                        revision:
                          description: The Hub dataset's branch, tag or commit. It is pinned to a commit at the first start.
                          type: string
                          minLength: 1
                          maxLength: 256
                          default: main
                        source:
                          description: A text file with a prompt on each line.
                          type: string
                          minLength: 1
                          maxLength: 4096
                        target:
                          description: A text file with the completion of each line of source.
                          type: string
                          minLength: 1
                          maxLength: 4096
                        documents:
                          description: What a row of a text file is. Blank lines separate paragraphs.
                          type: string
                          enum:
                          - paragraphs
                          - lines
                          - files
                          default: paragraphs
                        encoding:
                          description: 'The encoding of JSON, CSV, TSV and text files: any Python codec, such as cp1252 or
                            utf-16.'
                          type: string
                          minLength: 1
                          maxLength: 256
                          default: utf-8
                        sheet:
                          description: 'The name of the sheet to read in an .xlsx file. Default: the only one that is not
                            empty.'
                          type: string
                          minLength: 1
                          maxLength: 256
                        ratio:
                          description: 'How many times over this source enters the training mix: 0.5 is half of its rows.'
                          type: number
                          maximum: 1000
                          minimum: 0
                          exclusiveMinimum: true
                          default: 1
                        maxRows:
                          description: Read only the first rows.
                          type: integer
                          maximum: 2147483647
                          minimum: 1
                        columns:
                          description: This source's columns, in place of data.columns.
                          type: object
                          x-kubernetes-validations:
                          - rule: '!has(self.messages) || !has(self.prompt) && !has(self.completion)'
                            message: give either messages, or prompt and completion
                            fieldPath: .messages
                          - rule: '!has(self.text) || !has(self.messages) && !has(self.prompt) && !has(self.completion)'
                            message: give either text, or the columns of a conversation
                            fieldPath: .text
                          properties:
                            prompt:
                              description: The column that holds the prompt.
                              type: string
                              minLength: 1
                              maxLength: 256
                            completion:
                              description: The column that holds the text to learn.
                              type: string
                              minLength: 1
                              maxLength: 256
                            messages:
                              description: 'The column that holds a conversation: a list of role and content.'
                              type: string
                              minLength: 1
                              maxLength: 256
                            text:
                              description: The column that holds a document, or the text to classify.
                              type: string
                              minLength: 1
                              maxLength: 256
                            chosen:
                              description: The column that holds the better reply, for dpo.
                              type: string
                              minLength: 1
                              maxLength: 256
                            rejected:
                              description: The column that holds the worse reply, for dpo.
                              type: string
                              minLength: 1
                              maxLength: 256
                            label:
                              description: The column that holds the class, for classify.
                              type: string
                              minLength: 1
                              maxLength: 256
                            forget:
                              description: The column that is true for rows to forget and false for rows to retain, for ga
                                and npo.
                              type: string
                              minLength: 1
                              maxLength: 256
                            image:
                              description: 'The column that holds an image or a list of them: paths from the data file''s
                                folder, or embedded.'
                              type: string
                              minLength: 1
                              maxLength: 256
                    maxItems: 256
                    default: []
                  testFraction:
                    description: The share of the validation rows to hold out for the test, drawn from the seed.
                    type: number
                    minimum: 0
                    maximum: 1
                    exclusiveMaximum: true
                    default: 0
                  version:
                    description: Any text. Changing it starts a new run, on whatever the paths hold by then.
                    type: string
                    minLength: 1
                    maxLength: 256
                  transform:
                    description: FILE.py:FUNCTION. It is given each row of each source as a dict, and returns a dict, or None
                      to drop the row.
                    type: string
                    maxLength: 4096
                    pattern: ^.+\.py:[A-Za-z_][A-Za-z0-9_]*$
                  columns:
                    description: 'Which columns to read. Default: found by name.'
                    type: object
                    x-kubernetes-validations:
                    - rule: '!has(self.messages) || !has(self.prompt) && !has(self.completion)'
                      message: give either messages, or prompt and completion
                      fieldPath: .messages
                    - rule: '!has(self.text) || !has(self.messages) && !has(self.prompt) && !has(self.completion)'
                      message: give either text, or the columns of a conversation
                      fieldPath: .text
                    default: {}
                    properties:
                      prompt:
                        description: The column that holds the prompt.
                        type: string
                        minLength: 1
                        maxLength: 256
                      completion:
                        description: The column that holds the text to learn.
                        type: string
                        minLength: 1
                        maxLength: 256
                      messages:
                        description: 'The column that holds a conversation: a list of role and content.'
                        type: string
                        minLength: 1
                        maxLength: 256
                      text:
                        description: The column that holds a document, or the text to classify.
                        type: string
                        minLength: 1
                        maxLength: 256
                      chosen:
                        description: The column that holds the better reply, for dpo.
                        type: string
                        minLength: 1
                        maxLength: 256
                      rejected:
                        description: The column that holds the worse reply, for dpo.
                        type: string
                        minLength: 1
                        maxLength: 256
                      label:
                        description: The column that holds the class, for classify.
                        type: string
                        minLength: 1
                        maxLength: 256
                      forget:
                        description: The column that is true for rows to forget and false for rows to retain, for ga and npo.
                        type: string
                        minLength: 1
                        maxLength: 256
                      image:
                        description: 'The column that holds an image or a list of them: paths from the data file''s folder,
                          or embedded.'
                        type: string
                        minLength: 1
                        maxLength: 256
                  template:
                    description: How a row is laid out. auto is chat where there is a chat template, else plain. chatml is
                      a chat template for any model, with system text, tools and reasoning.
                    type: string
                    enum:
                    - auto
                    - chat
                    - chatml
                    - plain
                    - alpaca
                    default: auto
                  chatTemplate:
                    description: 'A Jinja file to use as the chat template. The export carries it. Default: the tokenizer''s.'
                    type: string
                    minLength: 1
                    maxLength: 4096
                  chatTemplateKwargs:
                    description: 'Variables for the chat template, such as {enable_thinking: false}. The export has them as
                      its defaults.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                  instruction:
                    description: Text to put before every prompt. A blank line follows it, unless it ends in white space.
                    type: string
                    minLength: 1
                    maxLength: 65536
                  instructionFile:
                    description: A file with an instruction on each line. Each row draws one in each epoch; evaluation takes
                      the first.
                    type: string
                    minLength: 1
                    maxLength: 4096
                  trainOnPrompt:
                    description: Train on every token of a row, not only on the completion.
                    type: boolean
                    default: false
                  maxLength:
                    description: Longer rows are cut; for pretrain, the length of a block. The default gives way to the model's
                      limit where that is lower.
                    type: integer
                    maximum: 16777216
                    minimum: 2
                    default: 2048
                  shuffle:
                    description: Draw a new order of rows for each epoch.
                    type: boolean
                    default: true
                  streaming:
                    description: Read the training rows as they are needed, with no cache. It needs training.maxSteps.
                    type: boolean
                    default: false
                  shuffleBuffer:
                    description: How many streamed rows are held and shuffled together.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                    default: 5000
              training:
                description: The optimisation.
                type: object
                x-kubernetes-validations:
                - rule: self.preferenceLoss == 'simpo' || self.simpoGamma == 0.5
                  message: applies only to preferenceLoss simpo
                  fieldPath: .simpoGamma
                - rule: '!has(self.warmupSteps) || self.warmupRatio == 0.03'
                  message: give either warmupSteps or warmupRatio
                  fieldPath: .warmupRatio
                - rule: self.schedule != 'constant' || self.minLearningRateRatio == 0.0
                  message: the constant schedule does not fall, so minLearningRateRatio does not apply
                  fieldPath: .minLearningRateRatio
                - rule: self.optimizer != 'sgd' || self.betas == [0.9, 0.999] && self.epsilon == 1e-8
                  message: betas and epsilon do not apply to sgd
                  fieldPath: .optimizer
                default:
                  batchSize: 16
                  schedule: cosine
                  minLearningRateRatio: 0.0
                  warmupRatio: 0.03
                  optimizer: adamw
                  betas:
                  - 0.9
                  - 0.999
                  epsilon: 1.0e-08
                  weightDecay: 0.0
                  maxGradNorm: 1.0
                  labelSmoothing: 0.0
                  preferenceLoss: sigmoid
                  simpoGamma: 0.5
                  desirableWeight: 1.0
                  undesirableWeight: 1.0
                  divergence: forward
                  temperature: 1.0
                  onPolicyRatio: 0.0
                  retainWeight: 1.0
                  seed: 42
                properties:
                  epochs:
                    description: 'Passes over the data. An epoch''s last step may be smaller; no row is dropped or repeated.
                      Default: 1, but under classify with no learningRate as many as give 200 steps, up to 20.'
                    type: number
                    maximum: 1000000.0
                    minimum: 0
                    exclusiveMinimum: true
                  maxSteps:
                    description: The number of optimizer steps. It wins over epochs.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  batchSize:
                    description: 'The global batch size: rows per optimizer step, over all ranks together. Under grpo it counts
                      prompts.'
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                    default: 16
                  learningRate:
                    description: 'The peak learning rate. Default: 2e-4 with an adapter, 2e-5 without; under grpo a tenth
                      of that, and under classify 1e-3 with an adapter.'
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                  schedule:
                    description: How the learning rate falls after the warm-up.
                    type: string
                    enum:
                    - cosine
                    - linear
                    - constant
                    default: cosine
                  minLearningRateRatio:
                    description: Where the schedule ends, as a share of the peak.
                    type: number
                    maximum: 1
                    minimum: 0
                    default: 0
                  warmupSteps:
                    description: 'Steps over which the learning rate rises from 0. Default: from warmupRatio.'
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                  warmupRatio:
                    description: The warm-up as a share of all steps, rounded up.
                    type: number
                    maximum: 1
                    minimum: 0
                    default: 0.03
                  optimizer:
                    description: The optimizer. adamw8bit keeps its state in 8 bits; sgd has no momentum.
                    type: string
                    enum:
                    - adamw
                    - adamw8bit
                    - sgd
                    default: adamw
                  betas:
                    description: AdamW's decay rates.
                    type: array
                    items:
                      type: number
                      minimum: 0
                      maximum: 1
                      exclusiveMaximum: true
                    minItems: 2
                    maxItems: 2
                    default:
                    - 0.9
                    - 0.999
                  epsilon:
                    description: AdamW's epsilon.
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                    default: 1.0e-08
                  weightDecay:
                    description: Weight decay. Biases and norms have none.
                    type: number
                    minimum: 0
                    default: 0
                  maxGradNorm:
                    description: The gradient is clipped to this norm. 0 turns clipping off.
                    type: number
                    minimum: 0
                    default: 1
                  labelSmoothing:
                    description: Label smoothing of the training loss.
                    type: number
                    minimum: 0
                    maximum: 1
                    exclusiveMaximum: true
                    default: 0
                  beta:
                    description: 'How firmly dpo, npo, kto and grpo hold the model to the one that the job started from. Default:
                      0.1, but 2 under simpo and 0 under grpo.'
                    type: number
                    minimum: 0
                  preferenceLoss:
                    description: The loss of dpo. simpo and orpo need no reference model.
                    type: string
                    enum:
                    - sigmoid
                    - ipo
                    - simpo
                    - orpo
                    default: sigmoid
                  simpoGamma:
                    description: The margin by which simpo wants the chosen reply to lead.
                    type: number
                    minimum: 0
                    default: 0.5
                  desirableWeight:
                    description: 'For kto: the weight of the rows whose label is true.'
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                    default: 1
                  undesirableWeight:
                    description: 'For kto: the weight of the rows whose label is false.'
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                    default: 1
                  divergence:
                    description: 'For distill: forward is KL(teacher, student), and reverse is KL(student, teacher).'
                    type: string
                    enum:
                    - forward
                    - reverse
                    default: forward
                  temperature:
                    description: 'For distill: both models'' logits are divided by this.'
                    type: number
                    maximum: 100
                    minimum: 0.01
                    default: 1
                  onPolicyRatio:
                    description: 'For distill: the share of rows whose reply the student samples.'
                    type: number
                    maximum: 1
                    minimum: 0
                    default: 0
                  retainWeight:
                    description: The weight of the loss on retained rows, in ga and npo.
                    type: number
                    minimum: 0
                    default: 1
                  classWeights:
                    description: 'For classify: balanced, or a map from every label to its weight. Default: all weigh the
                      same.'
                    x-kubernetes-preserve-unknown-fields: true
                  seed:
                    description: The seed of every random draw.
                    type: integer
                    maximum: 4294967295
                    minimum: 0
                    default: 42
                  continueFrom:
                    description: A finished run's directory. Its weights, ReLoRA base and optimizer state start this run,
                      which has its own data and schedule.
                    type: string
                    minLength: 1
                    maxLength: 4096
              rewards:
                description: 'For grpo: the scorers whose weighted sum is a reply''s reward.'
                type: array
                items:
                  type: object
                  required:
                  - type
                  x-kubernetes-validations:
                  - rule: has(self.pattern) == (self.type == 'regex')
                    message: type regex needs a pattern, and no other type takes one
                    fieldPath: .pattern
                  - rule: has(self.function) == (self.type == 'python')
                    message: type python needs a function, and no other type takes one
                    fieldPath: .function
                  - rule: self.type in ['regex', 'python'] || self.timeoutSeconds == 60.0
                    message: applies only to types regex and python
                    fieldPath: .timeoutSeconds
                  - rule: '!has(self.name) || !(self.name in [''loss'', ''perplexity'', ''accuracy'', ''f1'', ''rewardMargin'',
                      ''rewardAccuracy'', ''forgetLoss'', ''retainLoss'', ''reward'', ''rewardStd'', ''completionTokens'',
                      ''truncatedRatio'', ''kl''])'
                    message: 'these names are taken: loss, perplexity, accuracy, f1, rewardMargin, rewardAccuracy, forgetLoss,
                      retainLoss, reward, rewardStd, completionTokens, truncatedRatio, kl'
                    fieldPath: .name
                  properties:
                    type:
                      description: How a reply is scored. regex and python need no expected reply; the others compare with
                        the row's own.
                      type: string
                      enum:
                      - exactMatch
                      - contains
                      - numericMatch
                      - jsonMatch
                      - toolCall
                      - regex
                      - chrf
                      - python
                    name:
                      description: 'The name under which its mean is reported. Default: the type.'
                      type: string
                      maxLength: 63
                      pattern: ^[A-Za-z][-A-Za-z0-9_]*$
                    pattern:
                      description: 'For regex: a Python regular expression. A reply in which it is found scores 1.'
                      type: string
                      minLength: 1
                      maxLength: 4096
                    function:
                      description: 'For python: FILE.py:FUNCTION. It is called with the keywords prompt, completion and row,
                        and returns a number.'
                      type: string
                      maxLength: 4096
                      pattern: ^.+\.py:[A-Za-z_][A-Za-z0-9_]*$
                    timeoutSeconds:
                      description: 'For regex and python: the run stops if one reply takes longer to score.'
                      type: number
                      maximum: 86400
                      minimum: 0
                      exclusiveMinimum: true
                      default: 60
                    weight:
                      description: A reply's reward is the sum of its scores, each times its weight.
                      type: number
                      default: 1
                maxItems: 16
                default: []
              sampling:
                description: 'For grpo and distill: how the replies to train on are drawn.'
                type: object
                default:
                  generations: 8
                  temperature: 1.0
                  topP: 1.0
                  maxNewTokens: 512
                properties:
                  generations:
                    description: 'For grpo: how many replies are drawn for each prompt.'
                    type: integer
                    maximum: 1024
                    minimum: 2
                    default: 8
                  temperature:
                    description: The logits are divided by this.
                    type: number
                    maximum: 100
                    minimum: 0.01
                    default: 1
                  topP:
                    description: Draw only from the likeliest tokens whose probabilities add up to this.
                    type: number
                    maximum: 1
                    minimum: 0
                    exclusiveMinimum: true
                    default: 1
                  maxNewTokens:
                    description: The most tokens that a reply may have.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                    default: 512
              teacher:
                description: 'For distill: the model to learn from.'
                type: object
                required:
                - name
                properties:
                  name:
                    description: A Hub id or a folder. It must have the student's vocabulary.
                    type: string
                    minLength: 1
                    maxLength: 4096
                  revision:
                    description: A branch, tag or commit on the Hub. It is pinned to a commit at the first start.
                    type: string
                    minLength: 1
                    maxLength: 256
                    default: main
                  dtype:
                    description: The type of its weights and arithmetic. auto is the student's.
                    type: string
                    enum:
                    - auto
                    - float32
                    - bfloat16
                    - float16
                    default: auto
                  quantization:
                    description: Hold its linear layers, but for the head, in 4 bits or in 8.
                    type: string
                    enum:
                    - none
                    - nf4
                    - int8
                    default: none
                  trustRemoteCode:
                    description: Run the Python code that comes with it.
                    type: boolean
                    default: false
              evaluation:
                description: When to evaluate, and what to report.
                type: object
                default:
                  beforeTraining: false
                  samples: 0
                  metrics: []
                  metricRows: 256
                  lengths: []
                  require: []
                properties:
                  every:
                    description: 'Steps between evaluations. Default: each epoch''s end. The last step is always evaluated.'
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  beforeTraining:
                    description: Also evaluate before the first step.
                    type: boolean
                    default: false
                  samples:
                    description: At each evaluation, generate from the prompts of this many of its first rows, greedily, and
                      log the text.
                    type: integer
                    maximum: 1000
                    minimum: 0
                    default: 0
                  metrics:
                    description: Scorers of the replies that the model generates, greedily, at each evaluation.
                    type: array
                    items:
                      type: object
                      required:
                      - type
                      x-kubernetes-validations:
                      - rule: has(self.pattern) == (self.type == 'regex')
                        message: type regex needs a pattern, and no other type takes one
                        fieldPath: .pattern
                      - rule: has(self.function) == (self.type == 'python')
                        message: type python needs a function, and no other type takes one
                        fieldPath: .function
                      - rule: self.type in ['regex', 'python'] || self.timeoutSeconds == 60.0
                        message: applies only to types regex and python
                        fieldPath: .timeoutSeconds
                      - rule: '!has(self.name) || !(self.name in [''loss'', ''perplexity'', ''accuracy'', ''f1'', ''rewardMargin'',
                          ''rewardAccuracy'', ''forgetLoss'', ''retainLoss'', ''reward'', ''rewardStd'', ''completionTokens'',
                          ''truncatedRatio'', ''kl''])'
                        message: 'these names are taken: loss, perplexity, accuracy, f1, rewardMargin, rewardAccuracy, forgetLoss,
                          retainLoss, reward, rewardStd, completionTokens, truncatedRatio, kl'
                        fieldPath: .name
                      properties:
                        type:
                          description: How a reply is scored. regex and python need no expected reply; the others compare
                            with the row's own.
                          type: string
                          enum:
                          - exactMatch
                          - contains
                          - numericMatch
                          - jsonMatch
                          - toolCall
                          - regex
                          - chrf
                          - python
                        name:
                          description: 'The name under which its mean is reported. Default: the type.'
                          type: string
                          maxLength: 63
                          pattern: ^[A-Za-z][-A-Za-z0-9_]*$
                        pattern:
                          description: 'For regex: a Python regular expression. A reply in which it is found scores 1.'
                          type: string
                          minLength: 1
                          maxLength: 4096
                        function:
                          description: 'For python: FILE.py:FUNCTION. It is called with the keywords prompt, completion and
                            row, and returns a number.'
                          type: string
                          maxLength: 4096
                          pattern: ^.+\.py:[A-Za-z_][A-Za-z0-9_]*$
                        timeoutSeconds:
                          description: 'For regex and python: the run stops if one reply takes longer to score.'
                          type: number
                          maximum: 86400
                          minimum: 0
                          exclusiveMinimum: true
                          default: 60
                    maxItems: 16
                    default: []
                  metricRows:
                    description: How many rows of a split are generated for and scored, from the first.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                    default: 256
                  maxNewTokens:
                    description: 'The most tokens that a generated reply may have. Default: 64; with metrics twice the longest
                      expected reply, if that is more; where training samples every reply, sampling.maxNewTokens.'
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  lengths:
                    description: 'For pretrain: also report the perplexity on blocks of these lengths, which may exceed data.maxLength.'
                    type: array
                    items:
                      type: integer
                      maximum: 16777216
                      minimum: 2
                    maxItems: 32
                    default: []
                  earlyStopping:
                    description: Stop when the validation split no longer improves. The best checkpoint is kept, and is the
                      one exported.
                    type: object
                    properties:
                      patience:
                        description: Stop after this many evaluations in a row with no improvement.
                        type: integer
                        maximum: 2147483647
                        minimum: 1
                        default: 3
                      threshold:
                        description: An improvement beats the best so far by more than this.
                        type: number
                        minimum: 0
                        default: 0
                      metric:
                        description: 'What to follow: loss, or the name of a metric such as a scorer''s, of which more is
                          better.'
                        type: string
                        maxLength: 63
                        pattern: ^[A-Za-z][-A-Za-z0-9_]*$
                        default: loss
                  require:
                    description: What the exported model must reach on the test split, or else on validation. If it misses,
                      nothing is uploaded and the job fails.
                    type: array
                    items:
                      type: object
                      required:
                      - metric
                      x-kubernetes-validations:
                      - rule: has(self.atLeast) != has(self.atMost)
                        message: give either atLeast or atMost
                        fieldPath: .atLeast
                      properties:
                        metric:
                          description: 'loss, or the name of a metric: a scorer''s, or one of the task''s own, such as accuracy
                            or f1.'
                          type: string
                          maxLength: 63
                          pattern: ^[A-Za-z][-A-Za-z0-9_]*$
                        atLeast:
                          description: The lowest value that passes.
                          type: number
                        atMost:
                          description: The highest value that passes.
                          type: number
                    maxItems: 32
                    default: []
              checkpoint:
                description: When to save, and how much to keep.
                type: object
                default:
                  everyMinutes: 10.0
                  keep: 2
                properties:
                  every:
                    description: Steps between checkpoints.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  everyMinutes:
                    description: Minutes between checkpoints. Whichever of the two comes first applies.
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                    default: 10
                  keep:
                    description: How many checkpoints to keep.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                    default: 2
              export:
                description: What a finished run leaves.
                type: object
                x-kubernetes-validations:
                - rule: self.merged || self.adapter
                  message: 'nothing would be exported: merged and adapter are both false'
                  fieldPath: .merged
                - rule: has(self.hubRepo) || !self.hubPublic
                  message: hubPublic applies only to a hubRepo
                  fieldPath: .hubPublic
                default:
                  merged: true
                  adapter: true
                  dtype: auto
                  hubPublic: false
                properties:
                  merged:
                    description: Write model/, which plain transformers loads.
                    type: boolean
                    default: true
                  adapter:
                    description: Write adapter/, which peft loads, where the job trains an adapter.
                    type: boolean
                    default: true
                  dtype:
                    description: The type of model/. auto is model.dtype where that is set, else the base model's stored type.
                    type: string
                    enum:
                    - auto
                    - float32
                    - bfloat16
                    - float16
                    default: auto
                  uri:
                    description: Also copy model/ and adapter/ to this s3://BUCKET/FOLDER, or its like under gs:// or az://.
                      The AWS_, GOOGLE_ or AZURE_ variables give the address and the keys.
                    type: string
                    maxLength: 900
                    pattern: ^(s3|gs|az)://[a-z0-9][-a-z0-9._]+(/[^?#]*)?$
                  hubRepo:
                    description: Also push the export to this OWNER/NAME on the Hub, with HF_TOKEN.
                    type: string
                    maxLength: 200
                    pattern: ^[A-Za-z0-9_]([-A-Za-z0-9_.]*[A-Za-z0-9_])?/[A-Za-z0-9_]([-A-Za-z0-9_.]*[A-Za-z0-9_])?$
                  hubPublic:
                    description: hubRepo is public. A new repository is made so. Without this, a new one is private and a
                      public one refused.
                    type: boolean
                    default: false
              runtime:
                description: How the hardware is used.
                type: object
                x-kubernetes-validations:
                - rule: self.strategy == 'deepspeed' || self.deepspeed.stage == 2 && !self.deepspeed.offload && !has(self.deepspeed.config)
                  message: these settings apply only to strategy deepspeed
                  fieldPath: .deepspeed
                default:
                  strategy: auto
                  deepspeed:
                    stage: 2
                    offload: false
                  gradientCheckpointing: auto
                  compile: auto
                  attention: auto
                  kernels: auto
                  deterministic: false
                  stallTimeoutSeconds: 600
                properties:
                  strategy:
                    description: The distributed strategy. With ddp each rank holds the whole model; fsdp and deepspeed shard
                      it. auto is ddp where that fits, else fsdp.
                    type: string
                    enum:
                    - auto
                    - ddp
                    - fsdp
                    - deepspeed
                    default: auto
                  deepspeed:
                    description: The settings of strategy deepspeed.
                    type: object
                    x-kubernetes-validations:
                    - rule: '!has(self.config) || self.stage == 2 && !self.offload'
                      message: give either config, or stage and offload
                      fieldPath: .config
                    default:
                      stage: 2
                      offload: false
                    properties:
                      stage:
                        description: 'ZeRO''s stage: 1 splits the optimizer''s state, 2 also the gradients, and 3 also the
                          weights.'
                        type: integer
                        maximum: 3
                        minimum: 1
                        default: 2
                      offload:
                        description: Keep the optimizer's state, and at stage 3 the weights, in the host's memory.
                        type: boolean
                        default: false
                      config:
                        description: A DeepSpeed JSON file, in place of stage and offload. Its "auto" values are filled in.
                        type: string
                        minLength: 1
                        maxLength: 4096
                  microBatchTokens:
                    description: 'Tokens per micro-batch; a longer row goes alone. Gradient accumulation follows from it and
                      training.batchSize. Default: chosen to fit.'
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  gradientCheckpointing:
                    description: Activation checkpointing. true recomputes each block in the backward pass, and selective
                      only its feed-forward part. auto recomputes as little as lets the longest row fit.
                    x-kubernetes-preserve-unknown-fields: true
                    default: auto
                  compile:
                    description: Compile each block with torch.compile. auto does so for a long run on a GPU, where there
                      is a C++ compiler.
                    x-kubernetes-preserve-unknown-fields: true
                    default: auto
                  attention:
                    description: flash is FlashAttention on packed rows, on a GPU in 16 bits; sdpa is a call for each row;
                      eager is the model's own code, on padded rows. auto is the first that works, but on a CPU it uses tiled
                      attention for short rows.
                    type: string
                    enum:
                    - auto
                    - flash
                    - sdpa
                    - eager
                    default: auto
                  kernels:
                    description: liger is Liger's fused norm, RoPE, SwiGLU and loss, on a GPU. stock is the model's own code,
                      with each adapter computed by itself. auto is liger where that runs, and otherwise fuses what torch's
                      own kernels can.
                    type: string
                    enum:
                    - auto
                    - liger
                    - stock
                    default: auto
                  deterministic:
                    description: Use deterministic GPU kernels. The CPU is always deterministic.
                    type: boolean
                    default: false
                  stallTimeoutSeconds:
                    description: The attempt ends when no rank has made progress for this long. Downloading, loading, tokenising,
                      evaluating and saving are progress too.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                    default: 600
              tracking:
                description: Experiment trackers.
                type: object
                x-kubernetes-validations:
                - rule: self.project == 'kubetune' || self.wandb || self.mlflow
                  message: project applies only to wandb and mlflow
                  fieldPath: .project
                default:
                  tensorboard: false
                  wandb: false
                  mlflow: false
                  project: kubetune
                properties:
                  tensorboard:
                    description: Write event files to tracking/tensorboard in the run directory.
                    type: boolean
                    default: false
                  wandb:
                    description: Log to Weights & Biases. WANDB_API_KEY, WANDB_ENTITY and WANDB_MODE apply as usual.
                    type: boolean
                    default: false
                  mlflow:
                    description: Log to the MLflow server in MLFLOW_TRACKING_URI.
                    type: boolean
                    default: false
                  project:
                    description: The project in Weights & Biases, and the experiment in MLflow.
                    type: string
                    maxLength: 128
                    pattern: ^[^\\#?%:]+$
                    default: kubetune
              cluster:
                description: The pods and their volume.
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.podLabels) || self.podLabels.all(key, !key.startsWith(''kubetune.io/''))'
                  message: keys that start with kubetune.io/ are the operator's
                  fieldPath: .podLabels
                - rule: '!has(self.podAnnotations) || self.podAnnotations.all(key, !key.startsWith(''kubetune.io/''))'
                  message: keys that start with kubetune.io/ are the operator's
                  fieldPath: .podAnnotations
                - rule: '!has(self.podAnnotations) || !(''container.apparmor.security.beta.kubernetes.io/pytorch'' in self.podAnnotations)
                    || self.podAnnotations[''container.apparmor.security.beta.kubernetes.io/pytorch''] != ''unconfined'''
                  message: the restricted Pod Security level does not let AppArmor be turned off
                  fieldPath: .podAnnotations
                - rule: '!has(self.volumeMounts) || self.volumeMounts.all(mount, has(self.volumes) && self.volumes.exists(volume,
                    volume.name == mount.name))'
                  message: every mount must name one of cluster.volumes
                  fieldPath: .volumeMounts
                properties:
                  nodes:
                    description: 'The number of pods. Default: 1.'
                    type: integer
                    maximum: 1000
                    minimum: 1
                  gpusPerNode:
                    description: 'GPUs for each pod. 0 trains on the CPU. Default: 1.'
                    type: integer
                    maximum: 64
                    minimum: 0
                  processesPerNode:
                    description: 'Training processes (ranks) in each pod; the world size is this times nodes. Default: one
                      per GPU, or 1.'
                    type: integer
                    maximum: 1024
                    minimum: 1
                  backend:
                    description: 'What runs the pods. auto is a PyTorchJob where its CRD is installed and there is no queue,
                      else an Indexed Job. Default: "auto".'
                    type: string
                    enum:
                    - auto
                    - pytorchjob
                    - job
                  image:
                    description: 'The trainer''s image. Default: the chart''s.'
                    type: string
                    maxLength: 1024
                    pattern: ^[!-~]+$
                  storage:
                    description: The volume at /workspace, which holds the runs and the model cache. Relative paths start
                      at its root.
                    type: object
                    x-kubernetes-validations:
                    - rule: '!has(self.claimName) || (!has(self.size) || self.size == ''100Gi'') && !has(self.storageClassName)
                        && !has(self.accessMode) && !(has(self.deleteWithJob) && self.deleteWithJob)'
                      message: size, storageClassName, accessMode and deleteWithJob apply only to a new claim
                      fieldPath: .claimName
                    properties:
                      claimName:
                        description: 'An existing PersistentVolumeClaim. Default: a new one, named after the job with -workspace
                          at the end.'
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      size:
                        description: 'The least size of the new claim. Raising it expands the claim. Default: "100Gi".'
                        type: string
                        maxLength: 32
                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                      storageClassName:
                        description: 'The class of the new claim. Default: for ReadWriteMany the chart''s trainer.sharedStorageClassName,
                          else the cluster''s.'
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      accessMode:
                        description: 'For a job of one node that may get more. Default: ReadWriteMany only if the job starts
                          with several.'
                        type: string
                        enum:
                        - ReadWriteMany
                      deleteWithJob:
                        description: 'Delete the new claim, and the model on it, when the job is deleted. Default: false.'
                        type: boolean
                  maxRestarts:
                    description: 'How many failures in a row with no new checkpoint are tried again. Preemption, eviction
                      and the loss of a pod do not count. Default: 3.'
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                  activeDeadlineSeconds:
                    description: The job saves a checkpoint and fails once it has been active for this long, over all its
                      attempts. Time in a queue does not count, and suspending the job sets the clock back.
                    type: integer
                    maximum: 2147483647
                    minimum: 1
                  queue:
                    description: 'A LocalQueue of Kueue, in which the job waits until it is admitted. Default: the job''s
                      kueue.x-k8s.io/queue-name label, else the queue named default, if there is one.'
                    type: string
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                  queuePriorityClass:
                    description: 'A WorkloadPriorityClass of Kueue. Default: the job''s kueue.x-k8s.io/priority-class label.'
                    type: string
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                  ttlSecondsAfterFinished:
                    description: 'How long the Job or PyTorchJob and the pods of a finished job are kept. The FineTuneJob
                      and its claim stay. Default: for ever.'
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                  terminationGracePeriodSeconds:
                    description: 'The time that a pod has to finish its step and save a checkpoint when it is told to stop.
                      Default: 120.'
                    type: integer
                    maximum: 86400
                    minimum: 1
                  resources:
                    description: CPU, memory and other resources of each pod.
                    type: object
                    x-kubernetes-validations:
                    - rule: '!(has(self.limits) && has(self.limits.nvidia__dot__com__slash__gpu)) && !(has(self.requests)
                        && has(self.requests.nvidia__dot__com__slash__gpu))'
                      message: ask for GPUs with cluster.gpusPerNode, not with nvidia.com/gpu
                      fieldPath: .limits
                    properties:
                      requests:
                        description: 'What the scheduler sets aside for each pod. Default, unless it has a limit: 500m of
                          cpu and 1Gi of memory for each process. 0 asks for none.'
                        type: object
                        maxProperties: 32
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          cpu:
                            minimum: 0
                            pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                            maxLength: 32
                            x-kubernetes-preserve-unknown-fields: true
                          memory:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                            maxLength: 32
                          nvidia.com/gpu:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                            maxLength: 32
                      limits:
                        description: The most that each pod may use. Its processes divide a CPU limit among their threads.
                          Network devices and huge pages go here, such as rdma/ib, vpc.amazonaws.com/efa and hugepages-2Mi.
                        type: object
                        maxProperties: 32
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          cpu:
                            minimum: 0
                            pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                            maxLength: 32
                            x-kubernetes-preserve-unknown-fields: true
                          memory:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                            maxLength: 32
                          nvidia.com/gpu:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                            maxLength: 32
                  env:
                    description: Environment variables, as in a container.
                    type: array
                    items:
                      type: object
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: '!has(self.value) || !has(self.valueFrom)'
                        message: give either value or valueFrom
                        fieldPath: .valueFrom
                      - rule: '!self.name.startsWith(''PET_'')'
                        message: the operator sets the PET_ variables that join the nodes
                        fieldPath: .name
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                          minLength: 1
                          maxLength: 256
                        value:
                          description: 'Its value. Anyone who may read the job can read it: take a secret from valueFrom.'
                          type: string
                          maxLength: 32768
                        valueFrom:
                          description: 'Where its value comes from, such as {secretKeyRef: {name: hub, key: token}}.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                    maxItems: 256
                  envFrom:
                    description: Secrets and ConfigMaps whose keys become environment variables, as in a container.
                    type: array
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 64
                  volumes:
                    description: More volumes.
                    type: array
                    items:
                      type: object
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: '[has(self.configMap), has(self.secret), has(self.persistentVolumeClaim), has(self.emptyDir),
                          has(self.csi), has(self.hostPath)].exists_one(given, given)'
                        message: give exactly one of configMap, secret, persistentVolumeClaim, emptyDir, csi, hostPath
                        fieldPath: .name
                      - rule: '!self.name.startsWith(''kubetune-'')'
                        message: names that start with kubetune- are the operator's
                        fieldPath: .name
                      properties:
                        name:
                          description: The name by which volumeMounts refers to it.
                          type: string
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        configMap:
                          description: A ConfigMap, as in a pod.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        secret:
                          description: A Secret, as in a pod.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        persistentVolumeClaim:
                          description: A claim, as in a pod.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        emptyDir:
                          description: Scratch space, as in a pod.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        csi:
                          description: An inline CSI volume, as in a pod.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        hostPath:
                          description: A folder of the node, such as that of a NCCL plugin. It is always mounted read-only.
                          type: object
                          required:
                          - path
                          properties:
                            path:
                              description: One of the chart's trainer.hostPaths. The node must have that folder.
                              type: string
                              maxLength: 1024
                              pattern: ^/
                    maxItems: 64
                  volumeMounts:
                    description: Where those volumes appear.
                    type: array
                    items:
                      type: object
                      required:
                      - name
                      - mountPath
                      properties:
                        name:
                          description: One of cluster.volumes.
                          type: string
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        mountPath:
                          description: Where it appears in the container.
                          type: string
                          minLength: 1
                          maxLength: 4096
                        subPath:
                          description: 'The part of the volume to mount. Default: all of it.'
                          type: string
                          minLength: 1
                          maxLength: 4096
                        readOnly:
                          description: Mount it read-only.
                          type: boolean
                          default: false
                    maxItems: 64
                  nodeSelector:
                    description: Labels that a node must have.
                    type: object
                    additionalProperties:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                    maxProperties: 64
                  tolerations:
                    description: Taints that the pods tolerate. Pods with GPUs also tolerate nvidia.com/gpu. A node that is
                      unreachable or not ready is borne for 10 seconds, unless its taint is named here.
                    type: array
                    items:
                      type: object
                      properties:
                        key:
                          description: 'The taint''s key. Default: any.'
                          type: string
                          maxLength: 317
                        operator:
                          description: Whether the taint must have this value, or may have any.
                          type: string
                          enum:
                          - Equal
                          - Exists
                          default: Equal
                        value:
                          description: The taint's value.
                          type: string
                          maxLength: 63
                        effect:
                          description: 'The taint''s effect. Default: any.'
                          type: string
                          enum:
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                        tolerationSeconds:
                          description: 'How long a NoExecute taint is borne. Default: for ever.'
                          type: integer
                          maximum: 2147483647
                          minimum: 0
                    maxItems: 64
                  affinity:
                    description: Scheduling constraints, as in a pod.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  priorityClassName:
                    description: The pods' PriorityClass.
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                  runtimeClassName:
                    description: The pods' RuntimeClass, such as nvidia where that is not the nodes' default runtime.
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                  schedulerName:
                    description: The scheduler that places the pods.
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                  serviceAccountName:
                    description: The pods' ServiceAccount, one of those that the chart permits. Its API token is not mounted.
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                  imagePullSecrets:
                    description: Credentials for the image's registry.
                    type: array
                    items:
                      type: object
                      required:
                      - name
                      properties:
                        name:
                          description: A Secret in the job's namespace.
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    maxItems: 64
                  securityContext:
                    description: Who the trainer runs as.
                    type: object
                    properties:
                      runAsUser:
                        description: 'The user. It cannot be root. Default: 65532.'
                        type: integer
                        maximum: 2147483647
                        minimum: 1
                      runAsGroup:
                        description: 'The user''s group. Default: 65532.'
                        type: integer
                        maximum: 2147483647
                        minimum: 0
                      fsGroup:
                        description: 'The group that is given every file of the writable volumes. Unless you set it, a pod
                          that can write to a claim of yours has none. Default: 65532.'
                        type: integer
                        maximum: 2147483647
                        minimum: 0
                      supplementalGroups:
                        description: More groups of the user.
                        type: array
                        items:
                          type: integer
                          maximum: 2147483647
                          minimum: 0
                        maxItems: 64
                      platformIds:
                        description: 'Leave the ids that you do not set to the platform, such as OpenShift, or else to the
                          image. Default: false.'
                        type: boolean
                      ipcLock:
                        description: 'Give the trainer the IPC_LOCK capability, with which RDMA may pin more memory than the
                          node''s memlock limit. The chart''s trainer.allowIpcLock must permit it. Default: false.'
                        type: boolean
                  podLabels:
                    description: More labels for the pods, which also get the job's own.
                    type: object
                    additionalProperties:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                    maxProperties: 64
                  podAnnotations:
                    description: More annotations for the pods.
                    type: object
                    additionalProperties:
                      type: string
                      maxLength: 32768
                    maxProperties: 64
              suspend:
                description: Checkpoint, then free the pods.
                type: boolean
                default: false
          status:
            description: What the operator last observed.
            type: object
            default:
              observedGeneration: -1
            properties:
              observedGeneration:
                description: The generation of the spec that this status describes.
                type: integer
                default: -1
              phase:
                description: Where the job stands. The Ready condition says why.
                type: string
                enum:
                - Pending
                - Queued
                - Running
                - Restarting
                - Suspended
                - Succeeded
                - Failed
              conditions:
                description: The phase, in the form that tools wait for.
                type: array
                items:
                  type: object
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  properties:
                    type:
                      description: Succeeded and Failed are for kubectl wait; Ready, Reconciling and Stalled are for kstatus.
                      type: string
                      enum:
                      - Succeeded
                      - Failed
                      - Ready
                      - Reconciling
                      - Stalled
                    status:
                      description: Whether the condition holds.
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that the condition describes.
                      type: integer
                    lastTransitionTime:
                      description: When the condition's status last changed.
                      type: string
                      format: date-time
                maxItems: 8
                default: []
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              runId:
                description: The run, whose folder is /workspace/JOB/RUN_ID. It has a suffix where the folder without one
                  belongs to a job with other volumes, or of another namespace.
                type: string
              image:
                description: The image that the next attempt would run. kubetune submit and fetch move files with it.
                type: string
              defaults:
                description: What lies under the job's cluster section, if anything. kubetune submit places the job's volume
                  by it.
                type: object
                properties:
                  cluster:
                    description: The chart's trainer.defaults, less the fields that may hold a secret.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                  sharedStorageClassName:
                    description: The chart's trainer.sharedStorageClassName.
                    type: string
              attempt:
                description: The number of the latest attempt, from 1. Each start of the pods is one, and so is the pod that
                  prepares.
                type: integer
                default: 0
              prepared:
                description: The child.specHash whose model and data have been checked on a CPU.
                type: string
              restarts:
                description: How many attempts were lost and tried again.
                type: integer
                default: 0
              restartsByReason:
                description: The same, by reason.
                type: object
                additionalProperties:
                  type: integer
                maxProperties: 64
                default: {}
              failures:
                description: Failures in a row with no new checkpoint. The job fails when they exceed cluster.maxRestarts.
                type: integer
                default: 0
              progress:
                description: How far the run has come.
                type: object
                properties:
                  step:
                    description: Optimizer steps done.
                    type: integer
                    default: 0
                  totalSteps:
                    description: Optimizer steps in the whole run.
                    type: integer
                  loss:
                    description: The training loss of the last step.
                    type: number
                  evalLoss:
                    description: The last validation loss. Once training has ended, that of the exported step.
                    type: number
                  tokensPerSecond:
                    description: Recent speed, over all ranks.
                    type: number
                  etaSeconds:
                    description: The time that the remaining steps will take at that speed.
                    type: integer
              evaluations:
                description: By split, the loss and metrics of its last evaluation. Once training has ended, those of the
                  exported step.
                type: object
                additionalProperties:
                  type: object
                  additionalProperties:
                    type: number
              upstream:
                description: The export that the run starts from, under model.fromJob.
                type: object
                required:
                - name
                - revision
                - claimName
                properties:
                  name:
                    description: The job that model.fromJob names.
                    type: string
                  revision:
                    description: Its run id, and the digest of its model. As model.revision, it keeps this job on that model.
                    type: string
                  claimName:
                    description: The claim that holds that model.
                    type: string
              checkpoint:
                description: The newest checkpoint.
                type: object
                required:
                - step
                - path
                properties:
                  step:
                    description: The step after which it was saved.
                    type: integer
                  path:
                    description: Its folder, as the trainer sees it.
                    type: string
              snapshot:
                description: The newest snapshot of the base model. ReLoRA leaves one at each merge.
                type: object
                required:
                - step
                - path
                properties:
                  step:
                    description: The step after which it was saved.
                    type: integer
                  path:
                    description: Its folder, as the trainer sees it.
                    type: string
              model:
                description: The finished model.
                type: object
                required:
                - claimName
                - path
                properties:
                  claimName:
                    description: The claim that holds it.
                    type: string
                  path:
                    description: Its folder, with the claim mounted at /workspace. It is the adapter's if no merged model
                      was exported.
                    type: string
              modelDigest:
                description: A hash of the files of the run's merged model, but for its card.
                type: string
              lastFailure:
                description: What ended the last attempt that was lost.
                type: object
                required:
                - reason
                - message
                - attempt
                - time
                properties:
                  reason:
                    description: The cause, in one word.
                    type: string
                  message:
                    description: The cause, in the trainer's or Kubernetes' words.
                    type: string
                  attempt:
                    description: The attempt that it ended.
                    type: integer
                  time:
                    description: When the operator saw it.
                    type: string
                    format: date-time
              startTime:
                description: When the run's first attempt was started.
                type: string
                format: date-time
              completionTime:
                description: When the run succeeded or failed.
                type: string
                format: date-time
              activeSince:
                description: When the clock of cluster.activeDeadlineSeconds last started.
                type: string
                format: date-time
              activeSeconds:
                description: What that clock had counted before then.
                type: integer
              child:
                description: The PyTorchJob or Job of the latest attempt.
                type: object
                required:
                - name
                - backend
                - nodes
                - claimName
                - specHash
                - exportHash
                properties:
                  name:
                    description: Its name.
                    type: string
                  backend:
                    description: Its kind.
                    type: string
                    enum:
                    - pytorchjob
                    - job
                  nodes:
                    description: How many pods it has.
                    type: integer
                  claimName:
                    description: The claim that they mount.
                    type: string
                  specHash:
                    description: A hash of the settings that they were given.
                    type: string
                  exportHash:
                    description: A hash of the export section, and of what selects and judges the exported step. A job that
                      has succeeded runs again when that changes.
                    type: string
                  volumesHash:
                    description: A hash of the volumes from which they read their inputs, if any. Other volumes make another
                      run.
                    type: string
                  placementHash:
                    description: Hashes of the cluster section, alone and over the administrator's defaults. A child that
                      cannot start is replaced when those change.
                    type: string
                  prepares:
                    description: Whether its one pod only checks, downloads and tokenises the inputs, with no GPU.
                    type: boolean
                  queue:
                    description: Its LocalQueue. Such a child serves one attempt after another, and so keeps its admission.
                    type: string
                  generation:
                    description: Its generation when the attempt's pods started. Kueue raises that when it takes them away.
                    type: integer
                  uid:
                    description: Its uid, once it has been seen. From then on it is never created again.
                    type: string
                  podUids:
                    description: The pods seen so far. The attempt ends when one of them goes.
                    type: array
                    items:
                      type: string
                    maxItems: 1000
                    default: []
                  answered:
                    description: Whether the pod of node 0 has ever answered when polled for its progress.
                    type: boolean
                    default: false
                  silentSince:
                    description: When that pod stopped answering.
                    type: string
                    format: date-time
                  ending:
                    description: Why the attempt is ending, or has ended.
                    type: object
                    required:
                    - cause
                    - reason
                    - message
                    - time
                    properties:
                      cause:
                        description: 'Finished: the export is complete. Requested: the job was suspended, edited, prepared
                          or preempted by Kueue, or is out of time, or its upstream job runs again. Fatal: trying again cannot
                          help. Fault: it may. Disruption: a pod was taken away or turned away. Symptom: a pod hung or lost
                          its peers, and none says why.'
                        type: string
                        enum:
                        - Finished
                        - Requested
                        - Fatal
                        - Fault
                        - Disruption
                        - Symptom
                      reason:
                        description: The cause, in one word.
                        type: string
                      message:
                        description: The cause, in a sentence.
                        type: string
                      time:
                        description: When the operator saw the attempt begin to end.
                        type: string
                        format: date-time
                  stopped:
                    description: 'Whether the attempt is over: no pod of it still runs, and its ending has been counted.'
                    type: boolean
                    default: false
              display:
                description: The progress as kubectl get shows it.
                type: object
                properties:
                  step:
                    description: The step, of the total.
                    type: string
                  loss:
                    description: The loss, rounded.
                    type: string
                  eta:
                    description: The time left.
                    type: string
