"""Checks of the examples that use the generated template. tests/deployment deploys them with their own tools."""

import hashlib
import json
import re

import hcl2
import pytest
from cfnlint.decode import cfn_yaml

from tests.support.cfn_lint import list_lint_errors
from tests.support.example_apps import ExampleApp

HCL_OPTIONS = hcl2.SerializationOptions(with_comments=False, explicit_blocks=False, strip_string_quotes=True)


@pytest.fixture(scope="module")
def terraform_example(tmp_path_factory):
    example = ExampleApp("terraform", tmp_path_factory.mktemp("examples"))
    example.generate_template()
    return example


@pytest.fixture(scope="module")
def terraform_template(terraform_example):
    return json.loads((terraform_example.directory / "consumer.json").read_text())


@pytest.fixture(scope="module")
def terraform_configuration(terraform_example):
    source = "\n".join(path.read_text() for path in terraform_example.directory.glob("*.tf"))
    return hcl2.loads(source, serialization_options=HCL_OPTIONS)


@pytest.fixture(scope="module")
def terraform_resources(terraform_configuration):
    """The arguments of each resource and data source, by address."""
    return {
        f"{prefix}{resource_type}.{name}": arguments
        for block_type, prefix in [("resource", ""), ("data", "data.")]
        for block in terraform_configuration[block_type]
        for resource_type, resources in block.items()
        for name, arguments in resources.items()
    }


def test_the_sam_example_passes_its_own_test_and_cfn_lint(tmp_path):
    example = ExampleApp("sam", tmp_path)
    example.generate_template()
    assert " passed" in example.run_command("pytest -q")
    assert list_lint_errors(cfn_yaml.load(example.directory / "template.yaml")) == []


def test_terraform_references_only_resources_that_it_defines(terraform_configuration, terraform_resources):
    addresses = set(re.findall(r"\b(?:data\.\w+|aws_\w+)\.\w+", json.dumps(terraform_configuration)))
    assert addresses
    assert addresses <= terraform_resources.keys()


def test_terraform_matches_the_templates_parameters_and_outputs(
    terraform_configuration, terraform_resources, terraform_template
):
    parameters = terraform_template["Parameters"]
    required_names = {name for name, parameter in parameters.items() if "Default" not in parameter}
    assert terraform_resources["aws_cloudformation_stack.consumer"]["parameters"].keys() == required_names
    [output_name] = re.findall(r'\.outputs\[\\"(\w+)', json.dumps(terraform_configuration))
    assert output_name in terraform_template["Outputs"]


def test_terraform_uploads_the_code_to_the_key_that_the_template_reads(
    terraform_example, terraform_resources, terraform_template
):
    code_object = terraform_resources["aws_s3_object.code"]
    archive = terraform_example.directory / code_object["source"].removeprefix("${path.module}/")
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    key = code_object["key"].replace(f'${{filesha256("{code_object["source"]}")}}', digest)

    locations = [
        resource["Properties"]["Code"]
        for resource in terraform_template["Resources"].values()
        if resource["Type"] == "AWS::Lambda::Function"
    ]
    assert locations == [{"S3Bucket": {"Ref": "CodeBucket"}, "S3Key": key}] * 2
