import { App, CfnOutput, Duration, NestedStack, Stack } from "aws-cdk-lib";
import { AttributeType, BillingMode, StreamViewType, Table } from "aws-cdk-lib/aws-dynamodb";
import { Runtime } from "aws-cdk-lib/aws-lambda";
import { NodejsFunction } from "aws-cdk-lib/aws-lambda-nodejs";
import { Topic } from "aws-cdk-lib/aws-sns";
import { CfnInclude } from "aws-cdk-lib/cloudformation-include";

const stack = new Stack(new App(), "orders-cdk");

const orders = new Table(stack, "Orders", {
  partitionKey: { name: "id", type: AttributeType.STRING },
  billingMode: BillingMode.PAY_PER_REQUEST,
  stream: StreamViewType.NEW_AND_OLD_IMAGES,
});

// It has no event source: the consumer reads the stream and invokes it.
const auditFunction = new NodejsFunction(stack, "Audit", {
  entry: "src/audit.ts",
  runtime: Runtime.NODEJS_24_X,
  timeout: Duration.seconds(30), // Equal to --timeout.
});

const alarmTopic = new Topic(stack, "AlarmTopic");

const consumer = new CfnInclude(new NestedStack(stack, "Consumer"), "Template", {
  templateFile: "consumer.json",
  parameters: {
    StreamArn: orders.tableStreamArn,
    FunctionArn: auditFunction.functionArn,
    AlarmTopicArn: alarmTopic.topicArn,
    ParentStackId: stack.stackId,
  },
});

new CfnOutput(stack, "AlarmTopicArn", { value: alarmTopic.topicArn });
new CfnOutput(stack, "OperatorPolicyArn", { value: consumer.getOutput("OperatorPolicyArn").value });
