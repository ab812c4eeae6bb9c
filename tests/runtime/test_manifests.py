"""The deployment files, checked against their published schemas and this package's versions."""

import gzip
import json
import re
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import ray
import yaml
from conftest import ROOT

from wsod import __version__

MANIFEST_FILES = sorted(ROOT.glob("cluster/*.yaml"))
MANIFESTS = [
    manifest for path in MANIFEST_FILES for manifest in yaml.safe_load_all(path.read_text())
]


def forbid_unknown_fields(schema):
    """Kubernetes silently drops a field that a CRD does not list, so make such a field an error."""
    if not isinstance(schema, dict):
        return schema
    strict_schema = {key: forbid_unknown_fields(value) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        strict_schema["additionalProperties"] = False
    return strict_schema


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda manifest: manifest["kind"])
def test_kubernetes_manifest_is_valid_and_exposes_no_port(manifest):
    if manifest["kind"] == "RayCluster":
        schema_file = ROOT / "tests" / "fixtures" / "raycluster-v1.schema.json.gz"
        schema = json.loads(gzip.decompress(schema_file.read_bytes()))
        jsonschema.validate(manifest, forbid_unknown_fields(schema))
        assert manifest["spec"]["authOptions"]["mode"] == "token"
        assert manifest["spec"]["rayVersion"] == ray.__version__
    else:
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    for exposing_field in ("LoadBalancer", "NodePort", "hostPort", "hostNetwork", "ipBlock"):
        assert exposing_field not in json.dumps(manifest)


def test_aws_cluster_config_is_valid_and_exposes_no_port():
    config = yaml.safe_load((ROOT / "ray_cluster.yaml").read_text())
    schema_file = Path(ray.__file__).parent / "autoscaler" / "ray-schema.json"
    jsonschema.validate(config, json.loads(schema_file.read_text()))
    for node_type in config["available_node_types"].values():
        assert node_type["node_config"]["SecurityGroupIds"]
    assert "0.0.0.0" not in json.dumps(config)


def test_image_tags_match_the_package_and_python_versions():
    dockerfile = ROOT / "cluster" / "Dockerfile"
    for path in (dockerfile, ROOT / "ray_cluster.yaml", *MANIFEST_FILES):
        assert re.findall(r"/wsod:(\S+)", path.read_text()) == [__version__], path
    python_version = (ROOT / ".python-version").read_text().strip()
    assert f"FROM python:{python_version}-" in dockerfile.read_text()
