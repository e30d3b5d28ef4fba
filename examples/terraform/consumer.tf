resource "aws_s3_bucket" "artifacts" {
  bucket_prefix = "orders-terraform-"
}

# The template reads the code from this key.
resource "aws_s3_object" "code" {
  bucket = aws_s3_bucket.artifacts.id
  key    = "resilient-stream/${filesha256("${path.module}/consumer.runtime.zip")}.zip"
  source = "${path.module}/consumer.runtime.zip"

  lifecycle {
    create_before_destroy = true # A rollback of the stack needs the previous object.
  }
}

# The hash in the key changes `template_url`, which makes Terraform update the stack.
resource "aws_s3_object" "template" {
  bucket = aws_s3_bucket.artifacts.id
  key    = "resilient-stream/${filesha256("${path.module}/consumer.json")}.json"
  source = "${path.module}/consumer.json"
}

resource "aws_cloudformation_stack" "consumer" {
  name         = "orders-terraform"
  template_url = "https://${aws_s3_bucket.artifacts.bucket_regional_domain_name}/${aws_s3_object.template.key}"
  capabilities = ["CAPABILITY_IAM"]

  parameters = {
    StreamArn     = aws_dynamodb_table.orders.stream_arn
    FunctionArn   = aws_lambda_function.audit.arn
    AlarmTopicArn = aws_sns_topic.alarms.arn
    CodeBucket    = aws_s3_object.code.bucket
  }
}

output "operator_policy_arn" {
  value = aws_cloudformation_stack.consumer.outputs["OperatorPolicyArn"]
}
