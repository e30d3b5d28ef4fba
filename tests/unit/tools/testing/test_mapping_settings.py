import subprocess
import sys

import pytest

from resilient_stream_tools.testing import MappingSettings

PROPERTIES = {
    "BatchSize": 7,
    "MaximumBatchingWindowInSeconds": 2,
    "ParallelizationFactor": 3,
    "MaximumRetryAttempts": 0,
    "MaximumRecordAgeInSeconds": -1,
    "BisectBatchOnFunctionError": True,
    "FunctionResponseTypes": ["ReportBatchItemFailures"],
    "FilterCriteria": {"Filters": [{"Pattern": '{"eventName": ["INSERT"]}'}]},
    "MetricsConfig": {"Metrics": ["EventCount"]},
    "StartingPosition": "LATEST",
}
EXPECTED_SETTINGS = {
    "batch_size": 7,
    "batching_window": 2,
    "parallelization_factor": 3,
    "retry_attempts": 0,
    "bisect": True,
    "partial_responses": True,
    "filters": ('{"eventName": ["INSERT"]}',),
    "metrics": True,
    "starting_position": "LATEST",
    "enabled": False,
    "uuid": "Sync",
    "destination": "arn:aws:s3:::Failures",
    "function_arn": "arn:aws:lambda:us-east-1:123456789012:function:Worker:live",
}


def build_mapping(**properties):
    return {"Type": "AWS::Lambda::EventSourceMapping", "Properties": {"FunctionName": "f", **properties}}


def test_settings_come_from_a_template_through_its_references():
    name = {"Fn::Select": [6, {"Fn::Split": [":", {"Ref": "Live"}]}]}
    resources = {
        "Failures": {"Type": "AWS::S3::Bucket"},
        "Live": {"Type": "AWS::Lambda::Alias", "Properties": {"FunctionName": {"Ref": "Worker"}, "Name": "live"}},
        "Intake": build_mapping(),
        "Sync": build_mapping(
            **PROPERTIES,
            Enabled=False,
            FunctionName={"Fn::Join": ["", [name, ":live"]]},
            DestinationConfig={"OnFailure": {"Destination": {"Fn::GetAtt": ["Failures", "Arn"]}}},
        ),
    }
    assert MappingSettings.from_template({"Resources": resources}) == MappingSettings(**EXPECTED_SETTINGS)


def test_settings_come_from_the_api():
    response = PROPERTIES | {
        "UUID": "Sync",
        "State": "Disabled",
        "FunctionArn": EXPECTED_SETTINGS["function_arn"],
        "DestinationConfig": {"OnFailure": {"Destination": EXPECTED_SETTINGS["destination"]}},
    }
    assert MappingSettings.from_api(response) == MappingSettings(**EXPECTED_SETTINGS)
    assert MappingSettings.from_api(response | {"DestinationConfig": {"OnFailure": {}}}).destination is None


def test_several_mappings_need_a_name():
    template = {"Resources": {name: build_mapping(**PROPERTIES) for name in ("SyncAB12", "AuditCD34")}}
    assert MappingSettings.from_template(template, "Audit").uuid == "AuditCD34"
    with pytest.raises(ValueError, match="selects one of: SyncAB12, AuditCD34"):
        MappingSettings.from_template(template)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ({}, "no Resources"),
        ({"Resources": {"Sync": build_mapping(**PROPERTIES, TumblingWindowInSeconds=5)}}, "no tumbling windows"),
        ({"Resources": {"Sync": build_mapping(**PROPERTIES | {"BatchSize": 0})}}, "accepts 1 to 10000"),
    ],
)
def test_a_template_that_cannot_be_modeled_is_rejected(template, message):
    with pytest.raises(ValueError, match=message):
        MappingSettings.from_template(template)


@pytest.mark.parametrize(
    ("module", "excluded_module"), [("testing", "aws_cdk"), ("pytest_plugin", "resilient_stream_tools.testing")]
)
def test_a_module_does_not_import_its_slow_dependencies(module, excluded_module):
    code = f"import sys, resilient_stream_tools.{module}; sys.exit({excluded_module!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
