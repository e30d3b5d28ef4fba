"""The stack's outputs, most of them commands to paste."""

from aws_cdk import CfnOutput, Stack


def add_outputs(stack: Stack, *, table_name: str, topic_arn: str, url: str) -> None:
    put_item = f"aws dynamodb put-item --region {stack.region} --table-name {table_name} --item"
    # Long-term credentials have no session token, and curl would sign an empty header without sending it.
    curl = (
        f'curl --aws-sigv4 aws:amz:{stack.region}:lambda --user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" '
        "${AWS_SESSION_TOKEN:+-Hx-amz-security-token:$AWS_SESSION_TOKEN}"
    )
    outputs = {
        "TableName": table_name,
        "EndpointUrl": url,
        "Try1AddProduct": put_item + """ '{"id":{"S":"p1"},"name":{"S":"Red kettle"},"price":{"N":"25"}}'""",
        "Try2Search": f"{curl} '{url}search?q=kettle'",
        "Try3Get": f"{curl} '{url}product?id=p1'",
        "Try4AddBadProduct": put_item + """ '{"id":{"S":"p2"},"name":{"S":"Teapot"},"price":{"S":"free"}}'""",
        "Try5SeeItParked": f"resilient-stream status --stack {stack.stack_name} --region {stack.region}",
        "Try6GetAlarms": f"aws sns subscribe --region {stack.region} --topic-arn {topic_arn} --protocol email "
        "--notification-endpoint YOUR_ADDRESS",
    }
    for name, value in outputs.items():
        CfnOutput(stack, name, value=value)
