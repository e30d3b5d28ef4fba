terraform {
  required_providers {
    aws     = { source = "hashicorp/aws", version = "~> 6.21" }
    archive = { source = "hashicorp/archive", version = "~> 2.7" }
  }
}

resource "aws_dynamodb_table" "orders" {
  name             = "orders-terraform"
  billing_mode     = "PAY_PER_REQUEST"
  hash_key         = "id"
  stream_enabled   = true
  stream_view_type = "NEW_AND_OLD_IMAGES"

  attribute {
    name = "id"
    type = "S"
  }
}

resource "aws_iam_role" "audit" {
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "lambda.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy_attachment" "audit_logs" {
  role       = aws_iam_role.audit.name
  policy_arn = "arn:aws:iam::aws:policy/service-role/AWSLambdaBasicExecutionRole"
}

data "archive_file" "audit" {
  type        = "zip"
  source_dir  = "${path.module}/src"
  output_path = "${path.module}/audit.zip"
}

# It has no event source mapping: the consumer reads the stream and invokes it.
resource "aws_lambda_function" "audit" {
  function_name    = "orders-terraform-audit"
  role             = aws_iam_role.audit.arn
  runtime          = "nodejs24.x"
  handler          = "audit.handler"
  filename         = data.archive_file.audit.output_path
  source_code_hash = data.archive_file.audit.output_base64sha256
  timeout          = 30 # Equal to --timeout.
}

resource "aws_sns_topic" "alarms" {}

output "alarm_topic_arn" {
  value = aws_sns_topic.alarms.arn
}
