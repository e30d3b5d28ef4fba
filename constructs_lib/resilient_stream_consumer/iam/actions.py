"""Sets of IAM actions."""

INVOKE = ("lambda:GetFunctionConfiguration", "lambda:InvokeFunction")
READ_STREAM = ("dynamodb:DescribeStream", "dynamodb:GetRecords", "dynamodb:GetShardIterator")
READ_STACK = ("cloudformation:DescribeStacks", "cloudformation:ListStackResources")
READ_STORE = ("dynamodb:BatchGetItem", "dynamodb:Query", "dynamodb:Scan")
WRITE_STORE = ("dynamodb:DeleteItem", "dynamodb:PutItem")
RESERVE_RATE = ("dynamodb:UpdateItem",)
DECRYPT = ("kms:Decrypt",)
ENCRYPT_AND_DECRYPT = ("kms:Decrypt", "kms:GenerateDataKey")
ENCRYPT_LOGS = ("kms:Decrypt", "kms:Describe*", "kms:Encrypt", "kms:GenerateDataKey*", "kms:ReEncrypt*")
WRITE_ENCRYPTED_LOGS = ("kms:Decrypt", "kms:DescribeKey", "kms:Encrypt", "kms:GenerateDataKey")
TRACE = ("xray:PutTelemetryRecords", "xray:PutTraceSegments")
VPC_ACCESS = (
    "ec2:AssignPrivateIpAddresses",
    "ec2:CreateNetworkInterface",
    "ec2:DeleteNetworkInterface",
    "ec2:DescribeNetworkInterfaces",
    "ec2:DescribeSubnets",
    "ec2:UnassignPrivateIpAddresses",
)
