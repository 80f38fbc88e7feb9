"""Manifests that `parse_job` and the API server must judge alike."""

MINIMAL = {"model": {"name": "base"}, "data": {"train": [{"path": "train.jsonl"}]}}


def merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def manifest(name="demo", **changes):
    spec = merged(MINIMAL, changes)
    return {"apiVersion": "kubetune.io/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": name}, "spec": spec}


def _train(**source):
    return {"data": {"train": [source]}}


def _validated(task, **evaluation):
    return {"task": task, "data": {"validationFraction": 0.1}, "evaluation": evaluation}


def _grpo(**reward):
    return {"task": "grpo", "rewards": [{"type": "numericMatch"} | reward]}


def _deepspeed(**settings):
    return {"runtime": {"strategy": "deepspeed", "deepspeed": settings}}


def _cluster(**fields):
    return {"cluster": fields}


EVERY_CLUSTER_FIELD = {
    "nodes": 3,
    "gpusPerNode": 4,
    "processesPerNode": 2,
    "backend": "job",
    "image": "registry.example/trainer:1",
    "storage": {"size": "1Ti", "storageClassName": "shared", "accessMode": "ReadWriteMany", "deleteWithJob": True},
    "maxRestarts": 0,
    "activeDeadlineSeconds": 86400,
    "queue": "team.gpus",
    "queuePriorityClass": "urgent",
    "ttlSecondsAfterFinished": 3600,
    "runtimeClassName": "nvidia",
    "terminationGracePeriodSeconds": 600,
    "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"cpu": 9, "rdma/ib": 1}},
    "env": [
        {"name": "NCCL_DEBUG", "value": "INFO"},
        {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}},
    ],
    "envFrom": [{"configMapRef": {"name": "proxy"}}],
    "volumes": [{"name": "corpus", "persistentVolumeClaim": {"claimName": "corpus", "readOnly": True}}],
    "volumeMounts": [{"name": "corpus", "mountPath": "/corpus", "subPath": "2024", "readOnly": True}],
    "nodeSelector": {"pool": "training"},
    "tolerations": [{"key": "spot", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60}],
    "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "rack"}]}},
    "priorityClassName": "system-cluster-critical",
    "schedulerName": "gang",
    "serviceAccountName": "default",
    "imagePullSecrets": [{"name": "registry"}],
    "securityContext": {"runAsUser": 1000, "runAsGroup": 1001, "fsGroup": 1002, "supplementalGroups": [1003]},
    "podLabels": {"team": "search"},
    "podAnnotations": {"example.com/cost-centre": "17"},
}

BEYOND_RESTRICTED = {
    "securityContext": {"ipcLock": True},
    "volumes": [{"name": "plugin", "hostPath": {"path": "/usr/share"}}],
    "volumeMounts": [{"name": "plugin", "mountPath": "/plugin", "readOnly": False}],
}
"""What a job gets only with the administrator's leave."""

ACCEPTED = [
    {},
    {"model": {"name": "llama-250m", "fromScratch": True, "tokenizer": "gpt2", "specialTokens": {"pad_token": "<p>"}}},
    {"model": {"fromScratch": True}, "adapter": {"rank": 8}, "relora": {"every": 5}, "training": {"warmupSteps": 5}},
    {"model": {"positions": "bipe-rope", "ropeScaling": {"type": "dynamic", "factor": 2.5}}},
    {"model": {"quantization": "nf4", "train": ["norm"]}, "adapter": {"type": "none"}},
    {"adapter": {"type": "mora", "moraType": 4, "from": "earlier"}, "relora": {"every": 5, "moraTypes": 4}},
    {"adapter": {"type": "adalora", "adaloraInitialRank": 17, "loraPlusRatio": 2.5}},
    {"model": {"name": None, "fromJob": "sft", "revision": "0123456789.abcdef0123"}},
    _grpo(type="regex", name="format", pattern="^#", weight=0.5),
    _grpo() | {"training": {"beta": 0}, "sampling": {"generations": 4, "topP": 0.9}},
    {"training": {"beta": 0.1}, "evaluation": {"maxNewTokens": 64}},  # as the CRD of release 0.1.0 stored them
    _validated(
        "sft",
        metrics=[{"type": "python", "function": "a.py:f", "timeoutSeconds": 5}],
        metricRows=8,
        earlyStopping={"metric": "python"},
        require=[{"metric": "loss", "atMost": 1}],
    ),
    {"task": "distill", "teacher": {"name": "big"}, "training": {"onPolicyRatio": 0.5}, "sampling": {"topP": 0.5}},
    {"task": "dpo", "training": {"preferenceLoss": "simpo", "simpoGamma": 1}},
    {"task": "kto", "training": {"continueFrom": "earlier"}, "data": {"transform": "a.py:f"}},
    {"cluster": EVERY_CLUSTER_FIELD},
    {"cluster": BEYOND_RESTRICTED},
    {"cluster": None, "training": {"maxSteps": None}},
    {"model": {"config": {"rope": {"theta": 10000}, "dropout": 0.1}}},
    {"adapter": {"type": "none", "alpha": 32, "dropout": 0}},
    {"training": {"optimizer": "sgd", "schedule": "constant", "warmupSteps": 0, "learningRate": 3e-4}},
    {"data": {"validationFraction": 0.1}, "evaluation": {"every": 5}},
    {"data": {"validation": [{"dataset": "owner/rows", "subset": "main", "split": "test"}]}},
    _cluster(storage={"claimName": "mine"}),
    _cluster(resources={"requests": {"cpu": 0.5}}),
    _deepspeed(stage=1, offload=True) | {"model": {"quantization": "nf4"}},
    {"runtime": {"strategy": "fsdp", "gradientCheckpointing": "selective", "compile": True}},
    {"task": "classify", "training": {"classWeights": "balanced"}, "data": {"columns": {"text": "a", "label": "b"}}},
    {"task": "classify", "training": {"classWeights": {"spam": 2, "ham": 0.5}}},
    {"task": "pretrain", "data": {"test": [{"path": "b.txt", "documents": "lines"}]}, "evaluation": {"lengths": [8]}},
    {"task": "npo", "training": {"beta": 1, "retainWeight": 2}, "model": {"visionEncoder": "eyes"}},
    {"data": {"validationFraction": 0.1, "testFraction": 0.5}, "evaluation": {"earlyStopping": {}, "samples": 1}},
    {"data": {"streaming": True, "shuffleBuffer": 10, "instructionFile": "pool.txt"}, "training": {"maxSteps": 5}},
    {"tracking": {"wandb": True, "project": "my runs"}, "export": {"uri": "s3://models/a b", "hubRepo": "me/a.1"}},
    {"data": {"chatTemplate": "mine.jinja", "chatTemplateKwargs": {"enable_thinking": False, "effort": "low"}}},
    {"task": "dpo", "data": {"template": "chatml"}},
    {"export": {"uri": "gs://my_models/a", "hubRepo": "me/a", "hubPublic": True}},
    _train(source="s3://corpus/a.en", target="s3://corpus/a.de", ratio=2.5),
]

# What is changed in the minimal spec, and the field that the refusal names.
REFUSED = [
    ({"model": {"specialTokens": {"padding": "<pad>"}}}, "spec.model.specialTokens"),
    ({"model": {"name": "llama-1b", "fromScratch": True}}, "spec.model.name"),
    ({"model": {"positions": "alibi", "ropeScaling": {"type": "yarn", "factor": 2}}}, "spec.model.ropeScaling"),
    ({"model": {"ropeScaling": {"type": "linear", "factor": 1}}}, "spec.model.ropeScaling.factor"),
    ({"model": {"quantization": "nf4"}, "adapter": {"type": "none"}}, "spec.model.quantization"),
    ({"model": {"quantization": "int8", "fromScratch": True}}, "spec.model.quantization"),
    ({"model": {"fromScratch": True}, "adapter": {"rank": 8}}, "spec.adapter.type"),
    ({"model": {"fromScratch": True}, "adapter": {"type": "lora", "from": "earlier"}}, "spec.adapter.from"),
    ({"adapter": {"type": "none", "loraPlusRatio": 2}}, "spec.adapter.type"),
    ({"adapter": {"type": "mora", "loraPlusRatio": 2}}, "spec.adapter.loraPlusRatio"),
    ({"adapter": {"type": "mora", "moraType": 5}}, "spec.adapter.moraType"),
    ({"adapter": {"moraType": 1}}, "spec.adapter.moraType"),
    ({"adapter": {"adaloraEvery": 5}}, "spec.adapter.type"),
    ({"adapter": {"type": "adalora", "adaloraInitialRank": 16}}, "spec.adapter.adaloraInitialRank"),
    ({"relora": {}}, "spec.relora.every"),
    ({"relora": {"every": 5, "warmupSteps": 5}}, "spec.relora.warmupSteps"),
    ({"relora": {"every": 5, "moraTypes": 4}}, "spec.relora.moraTypes"),
    ({"relora": {"every": 5}, "training": {"warmupSteps": 6}}, "spec.training.warmupSteps"),
    ({"relora": {"every": 5}, "adapter": {"type": "adalora"}}, "spec.relora"),
    ({"relora": {"every": 5}, "adapter": {"type": "none"}}, "spec.relora"),
    ({"relora": {"every": 5}, "adapter": {"type": "mora", "moraType": 3}}, "spec.adapter.moraType"),
    ({"relora": {"every": 5, "moraTypes": 4}, "adapter": {"type": "mora", "moraType": 6}}, "spec.adapter.moraType"),
    ({"model": None}, "spec.model"),
    ({"model": {"name": ""}}, "spec.model.name"),
    ({"model": {"name": None}}, "spec.model.name"),
    ({"model": {"fromJob": "sft"}}, "spec.model.name"),
    ({"model": {"name": None, "fromJob": "../sft"}}, "spec.model.fromJob"),
    ({"model": {"name": None, "fromJob": "sft", "revision": "v2"}}, "spec.model.revision"),
    ({"task": "translate"}, "spec.task"),
    ({"suspend": "yes"}, "spec.suspend"),
    ({"training": {"learningRat": 0.1}}, "spec.training.learningRat"),
    ({"training": {"learningRate": 0}}, "spec.training.learningRate"),
    ({"training": {"learningRate": "0.1"}}, "spec.training.learningRate"),
    ({"training": {"batchSize": 1.5}}, "spec.training.batchSize"),
    ({"training": {"betas": [0.9]}}, "spec.training.betas"),
    ({"training": {"warmupSteps": 1, "warmupRatio": 0.5}}, "spec.training.warmupRatio"),
    ({"training": {"schedule": "constant", "minLearningRateRatio": 0.1}}, "spec.training.minLearningRateRatio"),
    ({"training": {"optimizer": "sgd", "betas": [0, 0.5]}}, "spec.training.optimizer"),
    ({"adapter": {"dropout": 1}}, "spec.adapter.dropout"),
    ({"adapter": {"type": "none", "rank": 8}}, "spec.adapter.type"),
    ({"adapter": {"type": "none"}, "export": {"merged": False}}, "spec.export.merged"),
    ({"export": {"merged": False, "adapter": False}}, "spec.export.merged"),
    ({"export": {"uri": "s3://key:secret@models/a"}}, "spec.export.uri"),
    ({"export": {"hubPublic": True}}, "spec.export.hubPublic"),
    (_train(path="az://corpus:secret@account/rows.jsonl"), "spec.data.train[0].path"),
    ({"export": {"hubRepo": "no-owner"}}, "spec.export.hubRepo"),
    ({"tracking": {"tensorboard": True, "project": "mine"}}, "spec.tracking.project"),
    ({"evaluation": {"every": 10}}, "spec.evaluation"),
    ({"data": {"train": []}}, "spec.data.train"),
    ({"data": {"validation": [{"path": "v.jsonl"}], "validationFraction": 0.1}}, "spec.data.validationFraction"),
    ({"data": {"columns": {"messages": "turns", "prompt": "question"}}}, "spec.data.columns.messages"),
    (_train(), "spec.data.train[0].path"),
    (_train(path="rows.jsonl", dataset="owner/rows"), "spec.data.train[0].path"),
    (_train(path="rows.jsonl", split="test"), "spec.data.train[0].dataset"),
    (_train(source="a.en"), "spec.data.train[0].path"),
    (_train(source="a.en", target="a.de", columns={"prompt": "a"}), "spec.data.train[0].columns"),
    (_train(dataset="owner/rows", encoding="cp1252"), "spec.data.train[0].encoding"),
    (_train(source="a.en", target="a.de", sheet="Rows"), "spec.data.train[0].sheet"),
    (_train(dataset="owner/rows", documents="lines"), "spec.data.train[0].documents"),
    (_train(path="s3://key:secret@corpus/rows.jsonl"), "spec.data.train[0].path"),
    (_train(path="rows.jsonl", columns={"label": "stars"}), "spec.data.columns"),
    ({"data": {"columns": {"text": "body", "prompt": "question"}}}, "spec.data.columns.text"),
    ({"data": {"testFraction": 0.1}}, "spec.data.testFraction"),
    ({"data": {"test": [{"path": "test.jsonl", "ratio": 2}]}}, "spec.data.validation"),
    ({"data": {"instruction": "Add.", "instructionFile": "pool.txt"}}, "spec.data.instructionFile"),
    ({"data": {"streaming": True}}, "spec.training.maxSteps"),
    ({"data": {"streaming": True, "validationFraction": 0.1}}, "spec.data.streaming"),
    ({"data": {"shuffleBuffer": 10}}, "spec.data.shuffleBuffer"),
    ({"data": {"validationFraction": 0.1}, "evaluation": {"maxNewTokens": 5}}, "spec.evaluation.maxNewTokens"),
    ({"data": {"validationFraction": 0.1}, "evaluation": {"lengths": [8]}}, "spec.evaluation.lengths"),
    (_validated("classify", samples=1), "spec.evaluation.samples"),
    (_validated("ga", earlyStopping={}), "spec.evaluation.earlyStopping"),
    ({"task": "classify", "model": {"visionEncoder": "eyes"}}, "spec.model.visionEncoder"),
    ({"task": "classify", "data": {"template": "chat"}}, "spec.data.template"),
    ({"task": "classify", "data": {"chatTemplate": "mine.jinja"}}, "spec.data.chatTemplate"),
    ({"data": {"template": "chatml", "chatTemplate": "mine.jinja"}}, "spec.data.chatTemplate"),
    ({"task": "pretrain", "data": {"instruction": "Add."}}, "spec.data.instruction"),
    ({"task": "pretrain", "data": {"instructionFile": "pool.txt"}}, "spec.data.instructionFile"),
    ({"task": "dpo", "adapter": {"dropout": 0.1}}, "spec.adapter.dropout"),
    ({"task": "dpo", "data": {"trainOnPrompt": True}}, "spec.data.trainOnPrompt"),
    ({"task": "dpo", "training": {"labelSmoothing": 0.1}}, "spec.training.labelSmoothing"),
    ({"training": {"beta": 0.5}}, "spec.training.beta"),
    ({"task": "dpo", "training": {"beta": 0}}, "spec.training.beta"),
    ({"training": {"retainWeight": 2}}, "spec.training.retainWeight"),
    ({"training": {"preferenceLoss": "ipo"}}, "spec.training.preferenceLoss"),
    ({"task": "dpo", "training": {"simpoGamma": 1}}, "spec.training.simpoGamma"),
    ({"training": {"desirableWeight": 2}}, "spec.training.desirableWeight"),
    ({"training": {"undesirableWeight": 2}}, "spec.training.undesirableWeight"),
    ({"training": {"divergence": "reverse"}}, "spec.training.divergence"),
    ({"training": {"temperature": 2}}, "spec.training.temperature"),
    ({"training": {"onPolicyRatio": 0.5}}, "spec.training.onPolicyRatio"),
    ({"task": "kto", "training": {"batchSize": 1}}, "spec.training.batchSize"),
    ({"task": "grpo"}, "spec.rewards"),
    (_grpo() | {"task": "sft"}, "spec.rewards"),
    (_grpo(type="regex"), "spec.rewards[0].pattern"),
    (_grpo(function="a.py:f"), "spec.rewards[0].function"),
    (_grpo(timeoutSeconds=5), "spec.rewards[0].timeoutSeconds"),
    (_grpo(name="loss"), "spec.rewards[0].name"),
    ({"task": "distill"}, "spec.teacher"),
    ({"sampling": {"topP": 0.5}}, "spec.sampling"),
    ({"sampling": {"generations": 4}}, "spec.sampling.generations"),
    ({"evaluation": {"metrics": [{"type": "chrf"}]}}, "spec.evaluation"),
    (_validated("classify", metrics=[{"type": "chrf"}]), "spec.evaluation.metrics"),
    (_validated("sft", require=[{"metric": "loss"}]), "spec.evaluation.require[0].atLeast"),
    (_validated("sft", metricRows=8), "spec.evaluation.metricRows"),
    ({"runtime": {"deepspeed": {"stage": 3}}}, "spec.runtime.deepspeed"),
    (_deepspeed(config="ds.json", offload=True), "spec.runtime.deepspeed.config"),
    (_deepspeed(stage=3) | {"model": {"quantization": "nf4"}}, "spec.model.quantization"),
    (_deepspeed() | {"adapter": {"type": "adalora"}}, "spec.adapter.type"),
    (_deepspeed() | {"model": {"dtype": "float16"}}, "spec.model.dtype"),
    ({"runtime": {"strategy": "fsdp"}, "training": {"optimizer": "adamw8bit"}}, "spec.training.optimizer"),
    (_cluster(nodes=0), "spec.cluster.nodes"),
    (_cluster(nodes=1001), "spec.cluster.nodes"),
    (_cluster(nodeName="node-1"), "spec.cluster.nodeName"),
    (_cluster(image="two words"), "spec.cluster.image"),
    (_cluster(storage={"size": "plenty"}), "spec.cluster.storage.size"),
    (_cluster(storage={"claimName": "../other"}), "spec.cluster.storage.claimName"),
    (_cluster(storage={"claimName": "mine", "deleteWithJob": True}), "spec.cluster.storage.claimName"),
    (_cluster(resources={"limits": {"memory": 0.5e-9}}), "spec.cluster.resources.limits"),
    (_cluster(resources={"limits": {"cpu": -1}}), "spec.cluster.resources.limits"),
    (_cluster(resources={"limits": {"memory": "16 GB"}}), "spec.cluster.resources.limits"),
    (_cluster(resources={"limits": {"nvidia.com/gpu": 1}}), "spec.cluster.resources.limits"),
    (_cluster(env=[{"name": "A", "value": "b", "valueFrom": {}}]), "spec.cluster.env[0].valueFrom"),
    (_cluster(env=[{"name": "PET_NNODES", "value": "9"}]), "spec.cluster.env[0].name"),
    (_cluster(volumes=[{"name": "root", "hostPath": {"path": "etc"}}]), "spec.cluster.volumes[0].hostPath.path"),
    (_cluster(volumes=[{"name": "both", "emptyDir": {}, "secret": {}}]), "spec.cluster.volumes[0].name"),
    (_cluster(volumes=[{"name": "kubetune-shm", "emptyDir": {}}]), "spec.cluster.volumes[0].name"),
    (_cluster(volumeMounts=[{"name": "absent", "mountPath": "/absent"}]), "spec.cluster.volumeMounts"),
    (_cluster(securityContext={"runAsUser": 0}), "spec.cluster.securityContext.runAsUser"),
    (_cluster(securityContext={"privileged": True}), "spec.cluster.securityContext.privileged"),
    (_cluster(podLabels={"team": "two words"}), "spec.cluster.podLabels"),
    (_cluster(podLabels={"kubetune.io/job-uid": "another"}), "spec.cluster.podLabels"),
    (_cluster(podAnnotations={"kubetune.io/manifest": "{}"}), "spec.cluster.podAnnotations"),
    (
        _cluster(podAnnotations={"container.apparmor.security.beta.kubernetes.io/pytorch": "unconfined"}),
        "spec.cluster.podAnnotations",
    ),
    (_cluster(storage={"claimName": "mine", "accessMode": "ReadWriteMany"}), "spec.cluster.storage.claimName"),
    (_cluster(queue="other/queue"), "spec.cluster.queue"),
    (_cluster(activeDeadlineSeconds=0), "spec.cluster.activeDeadlineSeconds"),
    ({"runtime": {"stallTimeoutSeconds": 0}}, "spec.runtime.stallTimeoutSeconds"),
]
