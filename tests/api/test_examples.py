import re
from pathlib import Path

import pytest

from kubetune_api.manifest import load_manifest

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted(ROOT.glob("examples/**/*.yaml"))
    if "gitops" not in path.relative_to(ROOT).parts  # Those are Flux's and Argo CD's objects, with tests of their own.
}
IN_DOCS = {
    f"{page.name} {number}": block
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, block in enumerate(re.findall(r"```yaml\n(apiVersion: kubetune\.io.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES | IN_DOCS)
def test_every_manifest_that_we_show_is_valid(name, tmp_path):
    (tmp_path / "job.yaml").write_text((EXAMPLES | IN_DOCS)[name])
    assert load_manifest(tmp_path / "job.yaml").spec.data.train
