Transform: AWS::Serverless-2016-10-31
Description: An audit log of orders

Resources:
  Orders:
    Type: AWS::DynamoDB::Table
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions: [{ AttributeName: id, AttributeType: S }]
      KeySchema: [{ AttributeName: id, KeyType: HASH }]
      StreamSpecification: { StreamViewType: NEW_AND_OLD_IMAGES }

  # It has no DynamoDB event: the consumer reads the stream and invokes it.
  AuditFunction:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: src
      Handler: audit.handler
      Runtime: nodejs24.x
      Timeout: 30 # Equal to --timeout.

  AlarmTopic:
    Type: AWS::SNS::Topic

  Consumer:
    Type: AWS::Serverless::Application
    Properties:
      Location: consumer.json
      Parameters:
        StreamArn: !GetAtt Orders.StreamArn
        FunctionArn: !GetAtt AuditFunction.Arn
        AlarmTopicArn: !Ref AlarmTopic
        ParentStackId: !Ref AWS::StackId

Outputs:
  AlarmTopicArn:
    Value: !Ref AlarmTopic
  OperatorPolicyArn:
    Value: !GetAtt Consumer.Outputs.OperatorPolicyArn
