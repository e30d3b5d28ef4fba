# The service before adoption, with a plain event source mapping.
service: orders-serverless

provider:
  name: aws
  runtime: nodejs24.x

package:
  excludeDevDependencies: false # The patterns already exclude node_modules.
  patterns: ["!**", "src/**"]

functions:
  audit:
    handler: src/audit.handler
    timeout: 30
    events:
      - stream:
          type: dynamodb
          arn: !GetAtt Orders.StreamArn
          startingPosition: LATEST
          batchSize: 50

resources:
  - ${file(resources.yml)}
