service: orders-serverless

provider:
  name: aws
  runtime: nodejs24.x

package:
  excludeDevDependencies: false # The patterns already exclude node_modules.
  patterns: ["!**", "src/**"]

functions:
  # It has no stream event: consumer.json defines the mapping, under the same logical id.
  audit:
    handler: src/audit.handler
    timeout: 30 # Equal to --timeout.

resources:
  - ${file(resources.yml)}
  - ${file(consumer.json)}
